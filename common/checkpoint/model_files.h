#ifndef GRADMESH_COMMON_CHECKPOINT_MODEL_FILES_H_
#define GRADMESH_COMMON_CHECKPOINT_MODEL_FILES_H_

#include <map>
#include <string>
#include <vector>

#include "common/storage/file_system.h"
#include "common/storage/safetensors.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::checkpoint {

// The name of a type in safetensors.
std::string TypeName(v1::DataType type);

// Of all the attachments of a job together.
inline constexpr int64_t kMostAttachedBytes = 100'000'000;

// The names of the files that a job makes: those of its model, with the weights last, or else its
// predictions.
std::vector<std::string> ModelFiles(const v1::JobSpec& spec);

// The tensors of a model's weights, with no offsets yet.
safetensors::Index ModelTensors(const v1::Program& program);

// What the header of those weights says besides, so that they cannot pass for another vocabulary's.
safetensors::Metadata ModelMetadata(const v1::DataSummary& data);

// The files of a model but its weights, by name. Every checkpoint has them too.
using Description = std::map<std::string, std::string>;
absl::StatusOr<Description> ReadAttachments(FileSystem& files, const v1::ModelSpec& model);
absl::StatusOr<Description> DescribeModel(FileSystem& files, const v1::JobSpec& spec,
                                          const v1::DataSummary& data, const v1::Program& program);

// Writes the model of a checkpoint into a folder, a slab at a time. Its weights appear last.
// With `best`, they are those that the checkpoint keeps for `restore_best`.
absl::Status ExportModel(FileSystem& files, const std::string& checkpoint,
                         const std::string& directory, bool best = false);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_MODEL_FILES_H_
