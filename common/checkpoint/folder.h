// Lists, commits and removes the checkpoints in a job's folder.
//
// Ranks write a staged checkpoint in their attempt's folder. Commit adds the manifest and renames
// the folder to checkpoints/step-N, and from that rename on the checkpoint exists. Every function
// here blocks on file I/O.

#ifndef GRADMESH_COMMON_CHECKPOINT_FOLDER_H_
#define GRADMESH_COMMON_CHECKPOINT_FOLDER_H_

#include <string>
#include <vector>

#include "common/storage/file_system.h"
#include "gradmesh/v1/checkpoint.pb.h"
#include "gradmesh/v1/coordinator.pb.h"

namespace gradmesh::checkpoint {

// Returns the folder of a step's checkpoint. `parent` is the job's folder, or the attempt's for a
// staged checkpoint.
std::string DirectoryOf(std::string_view parent, int64_t step);

// Returns DATA_LOSS if the manifest is missing or has changed, and INVALID_ARGUMENT if a later
// release has written it.
absl::StatusOr<v1::CheckpointManifest> ReadManifest(FileSystem& files,
                                                    const std::string& directory);

v1::Checkpoint Summarize(const std::string& directory, const v1::CheckpointManifest& manifest);

// Reads the job's final status from status.json. If that file cannot be read, the result is an
// empty message.
v1::Job ReadStatus(FileSystem& files, const std::string& job_directory);

// Returns all checkpoints, oldest first; damaged ones have `damage` set. Missing files and wrong
// sizes are always detected. With `thorough`, every checksum is verified too.
absl::StatusOr<std::vector<v1::Checkpoint>> List(FileSystem& files,
                                                 const std::string& job_directory,
                                                 bool thorough = false);

// Moves a staged checkpoint out of the attempt's folder, adds its manifest and publishes it. After
// any error or crash the checkpoint is whole or absent, and the call can be repeated. Returns
// DATA_LOSS if a file of the manifest is missing or has the wrong size.
absl::Status Commit(FileSystem& files, const std::string& attempt_directory,
                    const std::string& job_directory, const v1::CheckpointManifest& manifest);

// Renames a checkpoint before deleting it, so that a crash never leaves a part under its name.
absl::Status Remove(FileSystem& files, const std::string& directory);
// Keeps a damaged checkpoint's files under a name that List ignores.
absl::Status SetAside(FileSystem& files, const std::string& directory);
// Deletes an attempt's staged checkpoints up to and including a step.
absl::Status RemoveStaged(FileSystem& files, const std::string& attempt_directory,
                          int64_t up_to_step);
// Deletes what an error or a crash in Commit or Remove has left behind.
absl::Status RemoveLeftovers(FileSystem& files, const std::string& job_directory,
                             int64_t up_to_step = INT64_MAX);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_FOLDER_H_
