#ifndef GRADMESH_COMMON_SYSTEM_RPC_ENDPOINT_H_
#define GRADMESH_COMMON_SYSTEM_RPC_ENDPOINT_H_

#include <string>

#include "absl/status/statusor.h"

// Where servers are, and what it takes to talk to them. An address is HOST:PORT or unix:PATH.
namespace gradmesh {

inline constexpr char kDefaultCoordinator[] = "127.0.0.1:7470";
inline constexpr char kTokenVariable[] = "GRADMESH_TOKEN";

// Whether only this host can reach it.
bool IsLocalAddress(std::string_view address);

struct Endpoint {
  std::string address;
  // In PEM. With it, the connection has TLS and its calls carry the token.
  std::string ca;
  std::string token;
};

// The same as the user states it, with paths for the last two.
struct EndpointFlags {
  std::string address = kDefaultCoordinator;
  std::string ca;
  std::string token_file;
};

// Without a token file, it takes the token out of the environment, so that no child inherits it.
absl::StatusOr<Endpoint> ReadEndpoint(const EndpointFlags& flags);

// The paths of a server's PEM files; all empty for no TLS.
struct TlsFiles {
  bool empty() const { return certificate.empty(); }

  std::string certificate;
  std::string key;
  std::string ca;
};

absl::StatusOr<std::string> ReadPem(const std::string& path);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_RPC_ENDPOINT_H_
