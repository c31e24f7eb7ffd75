#ifndef GRADMESH_COMMON_JOB_JOB_FILE_SYSTEM_H_
#define GRADMESH_COMMON_JOB_JOB_FILE_SYSTEM_H_

#include <memory>

#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"

namespace gradmesh {

// Whether a job may read a path that has no link, "." or ".." in it.
bool MayRead(const v1::FileAccess& access, std::string_view path);

// The files as one job sees them: its uploads at the paths that they came from, and nothing that it
// may not use, wherever a link or ".." leads. That gives PERMISSION_DENIED, whether it exists or
// not.
std::unique_ptr<FileSystem> JobFileSystem(FileSystem& files, v1::FileAccess access);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_JOB_FILE_SYSTEM_H_
