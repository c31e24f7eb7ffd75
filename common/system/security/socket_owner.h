// Finds the Unix user at the other end of a connection within this host. A cluster without TLS has
// no other way to tell its own programs from those of the host's other users.
//
// Addresses are IP:PORT, with an IPv6 address in brackets. A server's may also be localhost:PORT.
// Each check asks the kernel for single sockets and not for all of the host's, and no answer is
// kept that could go stale. All functions are thread-safe.

#ifndef GRADMESH_COMMON_SYSTEM_SECURITY_SOCKET_OWNER_H_
#define GRADMESH_COMMON_SYSTEM_SECURITY_SOCKET_OWNER_H_

#include <sys/types.h>

#include <string_view>

#include "absl/status/statusor.h"
#include "common/system/rpc/endpoint.h"

namespace gradmesh {

// Returns the owner of the TCP socket at `client` that is connected to `server`. Returns
// UNAVAILABLE if no process has such a socket open, or if the kernel does not say.
absl::StatusOr<uid_t> OwnerOfClient(std::string_view client, std::string_view server);

// Returns whether a user is this process's own, or root.
bool IsOwnUserOrRoot(uid_t user);

// Checks who would get a call to a coordinator that is on this host and has no TLS. Any other
// endpoint passes. Returns PERMISSION_DENIED unless that user is this process's own, root, or the
// one in GRADMESH_COORDINATOR_USER, and UNAVAILABLE if nothing listens. The address can change
// hands whenever the coordinator is down, so each call needs its own check.
absl::Status CheckCoordinatorUser(const Endpoint& endpoint);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_SECURITY_SOCKET_OWNER_H_
