#ifndef GRADMESH_WORKER_RANK_VARIABLES_WEIGHTS_FILE_H_
#define GRADMESH_WORKER_RANK_VARIABLES_WEIGHTS_FILE_H_

#include <string>

#include "common/storage/file_system.h"
#include "worker/rank/variables/shard.h"

// Moves shards to and from safetensors files of whole variables. A rank touches only its slices.
namespace gradmesh::rank {

// Reads what the model's weights have, converting types, and initialises the rest.
absl::Status LoadOrInitialize(FileSystem& files, const v1::ModelSpec& model, int64_t seed,
                              const Shards& shards);

// The file is complete when all ranks have returned. It refuses values that are not finite.
absl::Status SaveWeights(FileSystem& files, const std::string& path, const Site& site,
                         const v1::Program& program, const Shards& shards);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_VARIABLES_WEIGHTS_FILE_H_
