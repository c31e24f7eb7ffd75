#ifndef GRADMESH_COORDINATOR_GRPC_SERVICES_H_
#define GRADMESH_COORDINATOR_GRPC_SERVICES_H_

#include <memory>

#include "coordinator/auth/account_book.h"
#include "coordinator/coordinator.h"
#include "grpcpp/impl/service_type.h"

// These are the gRPC services for clients and for workers. Each handler checks the caller's token
// and role, and hands the request to a part of the Coordinator, which must outlive the service.
namespace gradmesh::coordinator {

std::unique_ptr<grpc::Service> MakeClientService(Coordinator& coordinator, AccountBook& accounts);
std::unique_ptr<grpc::Service> MakeClusterService(Coordinator& coordinator, AccountBook& accounts);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_GRPC_SERVICES_H_
