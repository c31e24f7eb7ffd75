// A root is a folder, on a disk or in a bucket, in which jobs may read; see docs/security.md.

#ifndef GRADMESH_COMMON_SYSTEM_SECURITY_ROOTS_H_
#define GRADMESH_COMMON_SYSTEM_SECURITY_ROOTS_H_

#include <string_view>

#include "absl/strings/str_replace.h"
#include "common/storage/paths.h"

namespace gradmesh {

// In a root, this stands for the name of the job's owner. It may be part of a bucket's name.
inline constexpr std::string_view kOwnerInRoot = "{user}";

// Acts as CheckPath, for a root.
inline absl::Status CheckRoot(std::string_view root) {
  return CheckPath(absl::StrReplaceAll(root, {{kOwnerInRoot, "user"}}));
}

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_SECURITY_ROOTS_H_
