// The files of a trained model (Program, manifest, vocabularies, attachments and weights), and
// their export from a checkpoint; see docs/formats.md.

#ifndef GRADMESH_COMMON_CHECKPOINT_MODEL_FILES_H_
#define GRADMESH_COMMON_CHECKPOINT_MODEL_FILES_H_

#include <map>
#include <string>
#include <vector>

#include "common/checkpoint/model_weights.h"
#include "common/storage/file_system.h"
#include "common/storage/safetensors.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::checkpoint {

// This limits all the attachments of a job together.
inline constexpr int64_t kMostAttachedBytes = 100'000'000;

// Returns the names of the files that a job produces: those of its model, with the weights or their
// index last, or those of its inference. Without a Program, the weights count as one file.
std::vector<std::string> ModelFiles(const v1::JobSpec& spec, const v1::Program& program = {});

// The contents of all the files of a model but its weights, by file name. Every checkpoint holds
// these files too.
using Description = std::map<std::string, std::string>;
absl::StatusOr<Description> ReadAttachments(FileSystem& files, const v1::ModelSpec& model);
absl::StatusOr<Description> DescribeModel(FileSystem& files, const v1::JobSpec& spec,
                                          const v1::DataSummary& data, const v1::Program& program);

// Writes a checkpoint's model into a folder, without holding a whole tensor in memory, and returns
// the path of the weights or their index, which appears last. It replaces no file, and after an
// error leaves none. With `best`, the weights are those that the checkpoint keeps for
// `restore_best`.
absl::StatusOr<std::string> ExportModel(FileSystem& files, const std::string& checkpoint,
                                        const std::string& directory, bool best = false);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_MODEL_FILES_H_
