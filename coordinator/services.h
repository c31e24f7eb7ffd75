#ifndef GRADMESH_COORDINATOR_SERVICES_H_
#define GRADMESH_COORDINATOR_SERVICES_H_

#include <memory>

#include "coordinator/coordinator.h"
#include "grpcpp/impl/service_type.h"

// The RPC handlers. Each converts a request, calls the coordinator, and converts the answer.
namespace gradmesh::coordinator {

std::unique_ptr<grpc::Service> MakeClientService(Coordinator& coordinator);
std::unique_ptr<grpc::Service> MakeClusterService(Coordinator& coordinator);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SERVICES_H_
