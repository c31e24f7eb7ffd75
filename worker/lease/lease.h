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

// A rank's lease: a gRPC stream to its worker, on which it gets its task and sends a heartbeat with
// its reports several times a second. If the stream breaks before Finish, as when the worker dies,
// the process exits at once. A rank therefore never outlives its attempt, even inside a collective.
class Lease final : public RankReporter {
 public:
  // Returns UNAVAILABLE if the worker gives no task.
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

  // Sends the outcome, and returns when the worker ends the stream. After a failure, that happens
  // only when the whole attempt has been ended: if this rank left earlier, others might report its
  // exit as the cause.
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
