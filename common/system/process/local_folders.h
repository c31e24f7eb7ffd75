// Checks and makes folders on this host's own disks.

#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_LOCAL_FOLDERS_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_LOCAL_FOLDERS_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"

namespace gradmesh {

// Returns whether the folder's file system is known to have no room for a few files of this total
// size.
bool IsFull(const std::string& folder, int64_t bytes);

// Fails, with advice for the user, if the folder for temporary files is full.
absl::Status CheckTemporarySpace(const std::string& folder);

// Makes a folder that only this user can enter, with its parents, or restricts one that exists.
// Fails if it is a link or another user's, as it may be in a folder like /tmp.
absl::Status MakePrivateDirectory(const std::string& path);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_LOCAL_FOLDERS_H_
