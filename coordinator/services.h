#ifndef GRADMESH_COORDINATOR_SERVICES_H_
#define GRADMESH_COORDINATOR_SERVICES_H_

#include <memory>

#include "coordinator/account_book.h"
#include "coordinator/coordinator.h"
#include "grpcpp/impl/service_type.h"

// The RPC handlers. Each checks the caller's token and role, and hands the request on.
namespace gradmesh::coordinator {

std::unique_ptr<grpc::Service> MakeClientService(Coordinator& coordinator, AccountBook& accounts);
std::unique_ptr<grpc::Service> MakeClusterService(Coordinator& coordinator, AccountBook& accounts);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SERVICES_H_
