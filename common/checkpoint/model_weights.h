// The files of a trained model's weights. A small model has model.safetensors. A large one has
// Hugging Face's shards, model-00001-of-00003.safetensors and so on, and an index of them.

#ifndef GRADMESH_COMMON_CHECKPOINT_MODEL_WEIGHTS_H_
#define GRADMESH_COMMON_CHECKPOINT_MODEL_WEIGHTS_H_

#include <string>
#include <vector>

#include "common/storage/safetensors.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::checkpoint {

// Returns the safetensors dtype of a type, such as "F32".
std::string TypeName(v1::DataType type);

struct WeightsFile {
  // A part of a variable that is small enough to copy and convert.
  struct Slab {
    int variable;  // This indexes the Program's variables.
    Box box;
  };

  // Begins the file in a folder. The caller appends its slabs, with 16-bit floats as float32.
  absl::StatusOr<safetensors::FileWriter> Create(FileSystem& files, const std::string& directory,
                                                 const v1::DataSummary& data) const;
  // Returns all of the file's contents, in order.
  std::vector<Slab> Slabs(const v1::Program& program) const;

  std::string name;
  safetensors::Index tensors;
};

// Divides a model's tensors among files of at most `checkpoint.model_shard_bytes`. No tensor is
// split, so a larger one has a file to itself.
std::vector<WeightsFile> PlanWeightsFiles(const v1::JobSpec& spec, const v1::Program& program);

// Returns the names of these files, and last that of their index if they need one.
std::vector<std::string> NamesOf(const std::vector<WeightsFile>& weights);

// Writes the index, if there are several files.
absl::Status WriteWeightsIndex(FileSystem& files, const std::string& directory,
                               const std::vector<WeightsFile>& weights);

// Returns whether a folder has all of a model's weights.
absl::StatusOr<bool> HasWeights(FileSystem& files, const std::string& directory);

}  // namespace gradmesh::checkpoint

#endif  // GRADMESH_COMMON_CHECKPOINT_MODEL_WEIGHTS_H_
