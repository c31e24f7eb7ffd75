// Decides which of a job's files are images or sounds, and what the folders around them mean.

#ifndef GRADMESH_WORKER_DATA_MEDIA_INPUTS_H_
#define GRADMESH_WORKER_DATA_MEDIA_INPUTS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/data/inputs.h"

namespace gradmesh::data {

// Returns whether the job has an image or audio feature, or no features yet, as in `gradmesh new`.
bool MayReadMedia(const v1::DataSpec& spec);

// Returns a file's kind by its extension, or else by its first bytes.
absl::StatusOr<std::optional<MediaKind>> MediaKindOfFile(FileSystem& files,
                                                         const std::string& path);

// Replaces the files of each entry in `data.train` and `data.eval` by one MediaFolder, if they are
// mainly images or sounds. If a table named "metadata" lies among those, it gives the rows instead.
// Nothing changes for a job that has features, but none for such files.
absl::StatusOr<std::vector<InputFile>> GroupMediaFiles(FileSystem& files, const v1::DataSpec& spec,
                                                       std::vector<InputFile> inputs);

// Refuses training folders whose subfolders cannot be meant as the classes that `options` ask for.
absl::Status CheckClassFolders(const std::vector<InputFile>& inputs, const ReadOptions& options);

// Returns a warning for each folder that has files which are no rows.
std::vector<std::string> WarningsOfFolders(const std::vector<InputFile>& inputs);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_MEDIA_INPUTS_H_
