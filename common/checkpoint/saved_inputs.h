// Lets a job that resumes read from its checkpoint what it first read from its base model's folder,
// which may have been deleted since.

#ifndef GRADMESH_COMMON_CHECKPOINT_SAVED_INPUTS_H_
#define GRADMESH_COMMON_CHECKPOINT_SAVED_INPUTS_H_

#include <memory>
#include <string>

#include "common/storage/file_system.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh::checkpoint {

// Returns a file system in which the checkpoint's folder reads as that of a trained model without
// weights, and in which the checkpoint's copy stands in for an attachment that is gone. These files
// are verified as they are opened. If `checkpoint` is empty, all calls pass through. `files` and
// `model` must outlive the result.
std::unique_ptr<FileSystem> WithSavedInputs(FileSystem& files, const v1::ModelSpec& model,
                                            std::string checkpoint);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_SAVED_INPUTS_H_
