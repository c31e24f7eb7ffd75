#ifndef GRADMESH_WORKER_DAEMON_NETWORK_H_
#define GRADMESH_WORKER_DAEMON_NETWORK_H_

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace gradmesh::worker {

// Both are empty for loopback, which no other host can reach.
struct Interface {
  std::string name;
  std::string address;  // IPv4
};

// Finds an interface by its name or its address. It refuses any address but an interface's first,
// since Open MPI would listen on that one instead.
absl::StatusOr<Interface> StatedInterface(const std::string& wanted);

// That through which this host reaches a gRPC address, if it can tell.
Interface InterfaceTowards(const std::string& target);

// Tries whether a TCP port can be reached, without waiting for it.
class Knock {
 public:
  Knock(const std::string& address, int port, absl::Time now);
  Knock(const Knock&) = delete;
  Knock& operator=(const Knock&) = delete;
  ~Knock();

  // Once it is known.
  std::optional<absl::Status> Result(absl::Time now) const;

 private:
  const int socket_;
  const absl::Time started_;
  int error_ = 0;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_NETWORK_H_
