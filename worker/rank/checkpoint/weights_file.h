#ifndef GRADMESH_WORKER_RANK_CHECKPOINT_WEIGHTS_FILE_H_
#define GRADMESH_WORKER_RANK_CHECKPOINT_WEIGHTS_FILE_H_

#include <string>

#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/rank/executor/sharded_model.h"

// Moves shards to and from safetensors files of whole variables. A rank touches only its slices.
namespace gradmesh::rank {

// Reads what the model's weights have, converting types, and initialises the rest. What is indexed
// by words or classes is loaded by key.
absl::StatusOr<std::unique_ptr<ShardedModel>> LoadModel(FileSystem& files, const v1::Task& task,
                                                        const RankContext& context);

// The file is complete when all ranks have returned. It refuses values that are not finite.
absl::Status SaveWeights(FileSystem& files, const std::string& path, const RankContext& context,
                         const v1::Task& task, const Shards& shards);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_CHECKPOINT_WEIGHTS_FILE_H_
