// The addresses and credentials of servers, free of gRPC's headers. An address is HOST:PORT or
// unix:PATH.

#ifndef GRADMESH_COMMON_SYSTEM_RPC_ENDPOINT_H_
#define GRADMESH_COMMON_SYSTEM_RPC_ENDPOINT_H_

#include <string>

#include "absl/status/statusor.h"

namespace gradmesh {

inline constexpr char kDefaultCoordinator[] = "127.0.0.1:7470";
inline constexpr char kTokenVariable[] = "GRADMESH_TOKEN";

// Returns whether an address is a Unix socket or loopback, which only this host can reach.
bool IsLocalAddress(std::string_view address);

// All that a client needs to call a server.
struct Endpoint {
  std::string address;
  // The CA's certificate in PEM. If it is set, the connection uses TLS and calls carry the token.
  std::string ca;
  std::string token;
};

// An Endpoint as the command line gives it, with the paths of the CA and the token.
struct EndpointFlags {
  std::string address = kDefaultCoordinator;
  std::string ca;
  std::string token_file;
};

// Reads the files that the flags name. Without a token file, the token is that in GRADMESH_TOKEN.
// The variable is always removed, so that no child inherits it; call this before starting threads.
// A token without a CA is INVALID_ARGUMENT.
absl::StatusOr<Endpoint> ReadEndpoint(const EndpointFlags& flags);

// The paths of a server's PEM files. All are empty if the server has no TLS.
struct TlsFiles {
  bool empty() const { return certificate.empty(); }

  std::string certificate;
  std::string key;
  std::string ca;
};

absl::StatusOr<std::string> ReadPem(const std::string& path);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_RPC_ENDPOINT_H_
