#ifndef GRADMESH_WORKER_LEASE_LEASE_H_
#define GRADMESH_WORKER_LEASE_LEASE_H_

#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "gradmesh/v1/cluster.grpc.pb.h"
#include "worker/lease/rank_reporter.h"

namespace gradmesh {

// A rank's stream to its worker, on which a thread sends a heartbeat several times a second. If it
// breaks before Finish, the process exits at once, so a rank never outlives its attempt, even
// inside a collective.
class Lease final : public RankReporter {
 public:
  static absl::StatusOr<std::unique_ptr<Lease>> Acquire(const std::string& worker_address,
                                                        const v1::AttemptId& attempt, int rank);

  const v1::Task& task() const { return task_; }

  void Report(const v1::Record& record) override;
  void Report(const v1::SavedShard& shard) override;
  void Report(const v1::RankActivity& activity) override;
  void Report(const v1::ReadProgress& progress) override;
  void SetPhase(v1::RankStatus::Phase phase, int64_t step) override;
  void Warn(std::string_view warning) override;
  v1::Guidance guidance() const override;

  // Sends the outcome, and returns when the worker ends the stream. After a failure that is only
  // when the whole attempt is ended: if this rank left earlier, others might report that as the
  // cause.
  void Finish(const v1::Outcome& outcome);

 private:
  Lease() = default;

  void KeepListening();
  void KeepSending();

  std::unique_ptr<v1::Lease::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::RankMessage, v1::WorkerMessage>> stream_;
  v1::Task task_;

  mutable absl::Mutex mutex_;
  v1::RankMessage pending_ ABSL_GUARDED_BY(mutex_);
  v1::RankStatus status_ ABSL_GUARDED_BY(mutex_);
  v1::Guidance guidance_ ABSL_GUARDED_BY(mutex_);
  bool is_urgent_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> finishing_ = false;
  std::jthread listener_;
  std::jthread sender_;
};

}  // namespace gradmesh

#endif  // GRADMESH_WORKER_LEASE_LEASE_H_
