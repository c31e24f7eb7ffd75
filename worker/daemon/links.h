#ifndef GRADMESH_WORKER_DAEMON_LINKS_H_
#define GRADMESH_WORKER_DAEMON_LINKS_H_

#include <memory>
#include <stop_token>
#include <string>
#include <thread>

#include "absl/synchronization/notification.h"
#include "common/system/rpc/endpoint.h"
#include "gradmesh/v1/cluster.grpc.pb.h"
#include "grpcpp/channel.h"
#include "worker/daemon/supervisor.h"

// A worker's two conversations: with the coordinator, and with its ranks.
namespace gradmesh::worker {

// Reports and fetches orders until it goes. While the coordinator is away it keeps trying, and
// ranks train on.
class CoordinatorLink {
 public:
  // Without an `interface`, ranks use the one that reaches the coordinator.
  CoordinatorLink(const Endpoint& endpoint, std::optional<Interface> interface,
                  Supervisor& supervisor);
  // Sends a last report.
  ~CoordinatorLink();

  // One that is only slow to answer is not.
  bool IsCoordinatorAway() const { return channel_->GetState(false) != GRPC_CHANNEL_READY; }

  // Why the coordinator will not have this worker, if it will not.
  absl::Status refusal() const {
    return is_refused_.HasBeenNotified() ? refusal_ : absl::OkStatus();
  }

 private:
  v1::WorkerReport NextReport(absl::Duration timeout);
  void KeepReporting(const std::stop_token& stop);
  void KeepFetchingOrders(const std::stop_token& stop);

  const std::string address_;
  const std::optional<Interface> interface_;
  Supervisor& supervisor_;
  const std::shared_ptr<grpc::Channel> channel_;
  const std::unique_ptr<v1::Cluster::Stub> stub_;
  v1::WorkerInfo::Storage storage_;
  absl::Status refusal_;
  absl::Notification is_refused_;
  std::jthread reporter_;
  std::jthread fetcher_;
};

class LeaseService final : public v1::Lease::Service {
 public:
  explicit LeaseService(Supervisor& supervisor) : supervisor_(supervisor) {}

  grpc::Status Hold(grpc::ServerContext* context,
                    grpc::ServerReaderWriter<v1::WorkerMessage, v1::RankMessage>* stream) override;
  grpc::Status StartDaemon(grpc::ServerContext* context, const v1::StartDaemonRequest* request,
                           v1::StartDaemonResponse* response) override;

 private:
  Supervisor& supervisor_;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_LINKS_H_
