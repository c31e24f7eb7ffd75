// gRPC channels and servers with the settings that all gradmesh programs use.

#ifndef GRADMESH_COMMON_SYSTEM_RPC_RPC_H_
#define GRADMESH_COMMON_SYSTEM_RPC_RPC_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/system/rpc/endpoint.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/server.h"

namespace gradmesh {

// Returns a channel at once. It connects on its first call, and reconnects by itself.
std::shared_ptr<grpc::Channel> Connect(const Endpoint& endpoint);

struct RunningServer {
  std::unique_ptr<grpc::Server> server;
  std::string address;  // This has the chosen port, if 0 was asked for.
};

// Starts a server, with the standard health service. The services must outlive it.
absl::StatusOr<RunningServer> Serve(const std::string& address,
                                    const std::vector<grpc::Service*>& services,
                                    const TlsFiles& tls = {});

void SetTimeout(grpc::ClientContext& context, absl::Duration timeout);

// Converts a status for the wire. The field that it is marked with becomes the start of its
// message.
grpc::Status ToGrpc(const absl::Status& status);
// Converts the result of a call. A server that is stopping cancels the calls that reach it, so
// CANCELLED becomes UNAVAILABLE. A caller that cancels a call must itself remember why.
absl::Status FromGrpc(const grpc::Status& status);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_RPC_RPC_H_
