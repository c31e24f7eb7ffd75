// Confines a job to the files that its account may use.

#ifndef GRADMESH_COMMON_JOB_JOB_FILE_SYSTEM_H_
#define GRADMESH_COMMON_JOB_JOB_FILE_SYSTEM_H_

#include <memory>

#include "common/storage/file_system.h"
#include "common/storage/mount_guard.h"
#include "gradmesh/v1/task.pb.h"

namespace gradmesh {

// Returns whether a job may read a path, which must have no link, "." or ".." in it.
bool MayRead(const v1::FileAccess& access, std::string_view path);

Markers MarkersOf(const v1::FileAccess& access);

// Returns the file system as one job sees it, with its uploads at the paths that they came from. A
// path that leads outside the allowed folders, also through a link or "..", gives PERMISSION_DENIED
// whether it exists or not. `files` must outlive the result.
std::unique_ptr<FileSystem> JobFileSystem(FileSystem& files, v1::FileAccess access);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_JOB_FILE_SYSTEM_H_
