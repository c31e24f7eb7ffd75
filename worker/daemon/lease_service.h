#ifndef GRADMESH_WORKER_DAEMON_LEASE_SERVICE_H_
#define GRADMESH_WORKER_DAEMON_LEASE_SERVICE_H_

#include <list>
#include <vector>

#include "common/system/rpc/rpc.h"
#include "gradmesh/v1/cluster.grpc.pb.h"
#include "worker/daemon/supervisor.h"

namespace gradmesh::worker {

// The gRPC service that a worker offers to its own processes, on a Unix socket.
//
// A rank keeps one Hold stream, its lease, open for as long as it runs. The stream brings the rank
// its task and the requests to save or stop, and carries its heartbeats, records and outcome back.
// Each call occupies one of gRPC's threads until its rank or attempt ends.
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

// Serves leases at the worker's lease address until it is destroyed.
class LeaseServer {
 public:
  explicit LeaseServer(Supervisor& supervisor) : supervisor_(supervisor) {}
  LeaseServer(const LeaseServer&) = delete;
  LeaseServer& operator=(const LeaseServer&) = delete;
  ~LeaseServer();

  // Makes the socket. If that has been removed, a second call makes it again, and the leases that
  // are open stay so.
  absl::Status Listen();

 private:
  Supervisor& supervisor_;
  std::list<LeaseService> services_;
  std::vector<RunningServer> servers_;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_LEASE_SERVICE_H_
