// Keeps a job from reading an upload that has been damaged in the cluster's storage.

#ifndef GRADMESH_COMMON_CHECKPOINT_VERIFIED_UPLOADS_H_
#define GRADMESH_COMMON_CHECKPOINT_VERIFIED_UPLOADS_H_

#include <memory>

#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"

namespace gradmesh::checkpoint {

// Returns a file system that checks each upload against its SHA-256 when it is first opened. One
// that is damaged or missing gives INVALID_ARGUMENT, since only its user can mend it. `files` is
// the job's own view (common/job/job_file_system.h). Both arguments must outlive the result.
std::unique_ptr<FileSystem> VerifyingUploads(FileSystem& files, const v1::FileAccess& access);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_VERIFIED_UPLOADS_H_
