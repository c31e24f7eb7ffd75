#ifndef GRADMESH_WORKER_DAEMON_LINKS_H_
#define GRADMESH_WORKER_DAEMON_LINKS_H_

#include <memory>
#include <stop_token>
#include <string>
#include <thread>

#include "gradmesh/v1/cluster.grpc.pb.h"
#include "worker/daemon/supervisor.h"

// A worker's two conversations: with the coordinator, and with its ranks.
namespace gradmesh::worker {

// Reports and fetches orders until it goes. While the coordinator is away it keeps trying, and
// ranks train on.
class CoordinatorLink {
 public:
  CoordinatorLink(std::string address, Supervisor& supervisor);
  // Sends a last report.
  ~CoordinatorLink();

 private:
  void KeepReporting(const std::stop_token& stop);
  void KeepFetchingOrders(const std::stop_token& stop);

  const std::string address_;
  Supervisor& supervisor_;
  const std::unique_ptr<v1::Cluster::Stub> stub_;
  std::jthread reporter_;
  std::jthread fetcher_;
};

class LeaseService final : public v1::Lease::Service {
 public:
  explicit LeaseService(Supervisor& supervisor) : supervisor_(supervisor) {}

  grpc::Status Hold(grpc::ServerContext* context,
                    grpc::ServerReaderWriter<v1::Task, v1::RankMessage>* stream) override;

 private:
  Supervisor& supervisor_;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_LINKS_H_
