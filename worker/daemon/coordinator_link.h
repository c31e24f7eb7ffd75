#ifndef GRADMESH_WORKER_DAEMON_COORDINATOR_LINK_H_
#define GRADMESH_WORKER_DAEMON_COORDINATOR_LINK_H_

#include <atomic>
#include <memory>
#include <stop_token>
#include <string>
#include <thread>

#include "absl/synchronization/notification.h"
#include "common/system/rpc/endpoint.h"
#include "gradmesh/v1/cluster.grpc.pb.h"
#include "grpcpp/channel.h"
#include "worker/daemon/storage_watch.h"
#include "worker/daemon/supervisor.h"

namespace gradmesh::worker {

// A worker's connection to the coordinator. One thread sends the Supervisor's reports, which are
// also the heartbeat, and another long-polls for assignments. Both retry while the coordinator is
// unreachable, and the ranks keep training meanwhile. The public methods are thread-safe.
class CoordinatorLink {
 public:
  // Starts both threads. Without an `interface`, ranks use the one that reaches the coordinator.
  CoordinatorLink(const Endpoint& endpoint, std::optional<Interface> interface,
                  Supervisor& supervisor);
  // Stops the threads and sends a last report, for which it waits at most a second.
  ~CoordinatorLink();

  // Returns whether the coordinator of this worker's attempts is out of reach. One that answers
  // slowly is still connected.
  bool IsDisconnected() const {
    return has_other_storage_ || channel_->GetState(false) != GRPC_CHANNEL_READY;
  }

  // Returns the error with which the coordinator has rejected this worker, or OK. A rejection is
  // final, and the worker should exit.
  absl::Status refusal() const {
    return is_refused_.HasBeenNotified() ? refusal_ : absl::OkStatus();
  }

 private:
  // Makes one call, which a stop request cancels. Pauses after a failure, so that callers can loop.
  absl::Status Call(const std::stop_token& stop, absl::Duration timeout,
                    absl::FunctionRef<grpc::Status(grpc::ClientContext*)> call);
  v1::WorkerReport NextReport(absl::Duration timeout);
  void ReportLoop(const std::stop_token& stop);
  // Starts to watch the storage that a receipt names. Returns whether to report again at once.
  bool FollowStorage(const v1::ReportReceipt& receipt);
  void AssignmentsLoop(const std::stop_token& stop);
  // Fetches the task of each new assignment, and starts it. Returns the first error.
  absl::Status Apply(const v1::AssignmentSet& assigned, const std::stop_token& stop);

  const Endpoint endpoint_;
  const std::optional<Interface> interface_;
  Supervisor& supervisor_;
  const std::shared_ptr<grpc::Channel> channel_;
  const std::unique_ptr<v1::Cluster::Stub> stub_;
  StorageWatch storage_;
  // The storage that the coordinator has named last. Only the reporting thread uses this.
  std::string storage_path_;
  // The coordinator has another storage than the one on which this worker's attempts run.
  std::atomic<bool> has_other_storage_ = false;
  absl::Status refusal_;
  absl::Notification is_refused_;
  std::jthread reporter_;
  std::jthread fetcher_;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_COORDINATOR_LINK_H_
