// Keeps the daemons' files from the other Unix users of a host; see docs/security.md.

#ifndef GRADMESH_COMMON_SYSTEM_SECURITY_PRIVATE_FILES_H_
#define GRADMESH_COMMON_SYSTEM_SECURITY_PRIVATE_FILES_H_

#include <sys/types.h>

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradmesh {

// The default and the help of both daemons' --umask.
inline constexpr char kPrivateUmask[] = "077";
inline constexpr char kUmaskHelp[] =
    "The permissions to withhold from stored files, in octal. 027 lets the daemons' group read "
    "them, and 007 also write. Give the coordinator and all workers the same";

// Sets the umask of this process and its later children from octal text, and returns it.
absl::StatusOr<mode_t> SetUmask(std::string_view octal);

// Returns the umask as SetUmask takes it. No other thread may create a file meanwhile.
std::string CurrentUmask();

// Takes the permissions in `mask` from a file or a folder, which closes all that is in that folder
// too. A missing path is not an error. Returns FAILED_PRECONDITION if the path stays open to other
// users, as when it is not this user's or its file system has no permissions.
absl::Status Withhold(mode_t mask, const std::string& path);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_SECURITY_PRIVATE_FILES_H_
