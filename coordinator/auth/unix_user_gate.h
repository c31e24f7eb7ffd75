#ifndef GRADMESH_COORDINATOR_AUTH_UNIX_USER_GATE_H_
#define GRADMESH_COORDINATOR_AUTH_UNIX_USER_GATE_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/synchronization/notification.h"

namespace gradmesh::coordinator {

// Decides who may call a coordinator that has no accounts: its own Unix user and root. Thread-safe.
class UnixUserGate {
 public:
  // Call this once, as soon as the server listens, since only then is its port known. A Unix
  // socket must have been made under the daemon's umask, which is all that guards it. With
  // `admits_anyone`, nobody is refused.
  void Open(std::string address, bool admits_anyone);

  // Checks a caller by its address, as gRPC writes it. Returns PERMISSION_DENIED for another user,
  // and UNAVAILABLE if the user cannot be found out. Waits for Open.
  absl::Status Check(std::string_view peer) const;

 private:
  absl::Notification is_open_;
  // These two do not change once `is_open_` is notified.
  std::string address_;
  bool admits_anyone_ = false;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_AUTH_UNIX_USER_GATE_H_
