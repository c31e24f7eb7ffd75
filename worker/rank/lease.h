#ifndef GRADMESH_WORKER_RANK_LEASE_H_
#define GRADMESH_WORKER_RANK_LEASE_H_

#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gradmesh/v1/cluster.grpc.pb.h"

namespace gradmesh::rank {

// A rank's stream to its worker. If it breaks before Finish, the process exits at once, so a rank
// never outlives its attempt, even inside a collective.
class Lease {
 public:
  static absl::StatusOr<std::unique_ptr<Lease>> Acquire(const std::string& worker_address,
                                                        const v1::AttemptId& attempt, int rank);

  const v1::Task& task() const { return task_; }

  // Records go out in batches, a few times a second.
  void Report(const v1::Record& record);

  // Sends the outcome, and returns when the worker ends the stream. After a failure that is only
  // when the whole attempt is ended: if this rank left earlier, others might report that as the
  // cause.
  void Finish(const v1::Outcome& outcome);

 private:
  Lease() = default;

  void Flush();

  std::unique_ptr<v1::Lease::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::RankMessage, v1::Task>> stream_;
  v1::Task task_;
  v1::RankMessage pending_;
  absl::Time last_flush_ = absl::InfinitePast();
  std::atomic<bool> finishing_ = false;
  std::jthread watcher_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_LEASE_H_
