#ifndef GRADMESH_WORKER_DAEMON_NETWORK_H_
#define GRADMESH_WORKER_DAEMON_NETWORK_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

// Chooses the network interface over which ranks talk to other hosts, and tests routes to them.
namespace gradmesh::worker {

// A network interface. Both fields are empty for loopback, which no other host can reach.
struct Interface {
  std::string name;
  std::string address;  // IPv4
};

// Finds an interface by its name or its address. Fails with INVALID_ARGUMENT if there is none, or
// if the address is not the interface's first, which is the one that Open MPI would listen on.
absl::StatusOr<Interface> ResolveInterface(const std::string& wanted);

// Returns the interface through which this host reaches a gRPC address. The result is empty for a
// Unix socket, for localhost and loopback addresses, and if no route is found. Many hosts resolve
// their own name to loopback. For such a name, the result is the host's only network interface, or
// empty if it has several.
Interface InterfaceTowards(const std::string& target);

// Tests whether a TCP port accepts connections. No call blocks.
class PortProbe {
 public:
  PortProbe(const std::string& address, int port, absl::Time now);
  PortProbe(const PortProbe&) = delete;
  PortProbe& operator=(const PortProbe&) = delete;
  ~PortProbe();

  // Returns nullopt while the connection is pending, which it may be for a few seconds.
  std::optional<absl::Status> Result(absl::Time now) const;

 private:
  const int socket_;
  const absl::Time started_;
  int error_ = 0;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_NETWORK_H_
