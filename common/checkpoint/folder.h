#ifndef GRADMESH_COMMON_CHECKPOINT_FOLDER_H_
#define GRADMESH_COMMON_CHECKPOINT_FOLDER_H_

#include <string>
#include <vector>

#include "common/storage/file_system.h"
#include "gradmesh/v1/checkpoint.pb.h"
#include "gradmesh/v1/coordinator.pb.h"

// The checkpoints in a job's folder. One exists from the moment that its own folder has its name.
namespace gradmesh::checkpoint {

// `parent` is the folder of a job, or for a draft that of an attempt.
std::string DirectoryOf(std::string_view parent, int64_t step);

// DATA_LOSS if it is missing or has changed; INVALID_ARGUMENT if a later release has written it.
absl::StatusOr<v1::CheckpointManifest> ReadManifest(FileSystem& files,
                                                    const std::string& directory);

v1::Checkpoint Summarize(const std::string& directory, const v1::CheckpointManifest& manifest);

// The job as it was when it ended. It has no state if its folder has no readable status.json.
v1::Job ReadStatus(FileSystem& files, const std::string& job_directory);

// Oldest first, those too that are damaged. It finds missing and short files, and if `thorough`
// reads all that is there.
absl::StatusOr<std::vector<v1::Checkpoint>> List(FileSystem& files,
                                                 const std::string& job_directory,
                                                 bool thorough = false);

// Adds the manifest to the files that ranks have written, and moves them out of their reach. After
// any error or crash, the checkpoint is whole or absent, and this can be called again. DATA_LOSS if
// a file is not there.
absl::Status Commit(FileSystem& files, const std::string& attempt_directory,
                    const std::string& job_directory, const v1::CheckpointManifest& manifest);

// No part of it is ever left under its name.
absl::Status Remove(FileSystem& files, const std::string& directory);
// Keeps its files under a name that List passes over.
absl::Status SetAside(FileSystem& files, const std::string& directory);
absl::Status RemoveDrafts(FileSystem& files, const std::string& attempt_directory,
                          int64_t up_to_step);
// What an error or a crash in Commit or Remove has left.
absl::Status RemoveLeftovers(FileSystem& files, const std::string& job_directory,
                             int64_t up_to_step = INT64_MAX);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_FOLDER_H_
