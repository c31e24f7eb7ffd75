// Lists, commits and removes the checkpoints in a job's folder.
//
// Ranks write a staged checkpoint in a folder that only their attempt uses. The checkpoint exists
// once checkpoints/step-N/manifest.json does, which lists those files with their checksums. In an
// object store the files stay where they were written, in a subfolder of step-N. On a disk they are
// renamed along with the manifest, so that the folder step-N appears whole. Every function here
// blocks on file I/O.

#ifndef GRADMESH_COMMON_CHECKPOINT_FOLDER_H_
#define GRADMESH_COMMON_CHECKPOINT_FOLDER_H_

#include <string>
#include <vector>

#include "common/storage/file_system.h"
#include "gradmesh/v1/checkpoint.pb.h"
#include "gradmesh/v1/coordinator.pb.h"

namespace gradmesh::checkpoint {

// Returns the folder of a step's checkpoint, and the one in which an attempt stages it.
std::string DirectoryOf(std::string_view job_directory, int64_t step);
std::string StagedDirectoryOf(std::string_view attempt_directory, int64_t step);

// Returns DATA_LOSS if the manifest is missing or has changed, and INVALID_ARGUMENT if a later
// release has written it.
absl::StatusOr<v1::CheckpointManifest> ReadManifest(FileSystem& files,
                                                    const std::string& directory);

v1::Checkpoint Summarize(const std::string& directory, const v1::CheckpointManifest& manifest);

// Reads the job's final status from status.json. If that file is missing or damaged, the result is
// an empty message.
absl::StatusOr<v1::Job> ReadStatus(FileSystem& files, const std::string& job_directory);

// Returns all checkpoints, oldest first; damaged ones have `damage` set. Missing files and wrong
// sizes are always detected. With `thorough`, every checksum is verified too.
absl::StatusOr<std::vector<v1::Checkpoint>> List(FileSystem& files,
                                                 const std::string& job_directory,
                                                 bool thorough = false);

// Commits a staged checkpoint by writing its manifest. After any error or crash the checkpoint is
// whole or absent, and the call can be repeated. Returns DATA_LOSS if a file of the manifest is
// missing or has the wrong size.
absl::Status Commit(FileSystem& files, const std::string& attempt_directory,
                    const std::string& job_directory, v1::CheckpointManifest manifest);

// Removes a checkpoint, such that a crash never leaves a part of it with its manifest.
absl::Status Remove(FileSystem& files, const std::string& directory);

// Keeps a damaged checkpoint's files under a name that List ignores.
absl::Status SetAside(FileSystem& files, const std::string& directory);
// Returns the highest number of an attempt that has a subfolder in a checkpoint's, or else 0.
absl::StatusOr<int> LastWriter(FileSystem& files, const std::string& job_directory);

// Deletes the staged checkpoints in an attempt's own folder, up to and including a step.
absl::Status RemoveStaged(FileSystem& files, const std::string& attempt_directory,
                          int64_t up_to_step);
// Deletes all in checkpoints/ that is not committed: what an error or a crash in Commit or Remove
// has left behind, and in an object store the staged checkpoints.
absl::Status RemoveLeftovers(FileSystem& files, const std::string& job_directory,
                             int64_t up_to_step = INT64_MAX);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_FOLDER_H_
