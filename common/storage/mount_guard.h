// Tells storage from the bare mount point that is left while it is not mounted. The mount point
// takes writes as the storage does, and every file seems to be missing there.

#ifndef GRADMESH_COMMON_STORAGE_MOUNT_GUARD_H_
#define GRADMESH_COMMON_STORAGE_MOUNT_GUARD_H_

#include <map>
#include <memory>
#include <string>

#include "common/storage/file_system.h"

namespace gradmesh {

// Maps the path of a marker file to its contents. While that file is missing or differs, the folder
// that has it is not the one that gradmesh means.
using Markers = std::map<std::string, std::string>;

// Returns an outage unless every marker can be read and has its contents.
absl::Status CheckMarkers(FileSystem& files, const Markers& markers);

// Returns a file system in which any call on a marker's folder gives an outage while CheckMarkers
// would, so no file is begun there or reported missing. A Writer checks again only after an error.
// `files` must outlive the result, and the result must outlive all calls of its writers.
std::unique_ptr<FileSystem> GuardMounts(FileSystem& files, Markers markers);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_MOUNT_GUARD_H_
