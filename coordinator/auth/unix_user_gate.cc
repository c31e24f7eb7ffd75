#include "coordinator/auth/unix_user_gate.h"

#include <sys/stat.h>
#include <unistd.h>

#include "absl/log/log.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"
#include "common/system/security/socket_owner.h"

namespace gradmesh::coordinator {

void UnixUserGate::Open(std::string address, bool admits_anyone) {
  if (std::string_view path = address; admits_anyone && absl::ConsumePrefix(&path, "unix:")) {
    const bool is_changed = chmod(std::string(path).c_str(), ACCESSPERMS) == 0;
    PLOG_IF(WARNING, !is_changed) << "cannot open " << path << " to other users";
  }
  address_ = std::move(address);
  admits_anyone_ = admits_anyone;
  is_open_.Notify();
}

absl::Status UnixUserGate::Check(std::string_view peer) const {
  is_open_.WaitForNotification();
  if (admits_anyone_ || address_.starts_with("unix:")) return absl::OkStatus();
  // A peer is a URI, such as ipv4:127.0.0.1:5000 or ipv6:%5B::1%5D:5000.
  const std::string client =
      absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}});
  const absl::StatusOr<uid_t> user = OwnerOfClient(client, address_);
  if (!user.ok()) {
    return absl::UnavailableError(absl::StrCat(
        "this coordinator has no accounts, and cannot tell which Unix user calls it: ",
        user.status().message(), ". Start it with --listen unix:PATH, or use gradmesh init"));
  }
  if (IsOwnUserOrRoot(*user)) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat(
      "this coordinator has no accounts, so it serves only root and its own Unix user (uid ",
      geteuid(), "), and not uid ", *user,
      ". To share it, its owner can set up accounts with gradmesh init, or give it --insecure"));
}

}  // namespace gradmesh::coordinator
