#ifndef GRADMESH_WORKER_DAEMON_LEASE_SERVICE_H_
#define GRADMESH_WORKER_DAEMON_LEASE_SERVICE_H_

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

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_LEASE_SERVICE_H_
