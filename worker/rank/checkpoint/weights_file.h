#ifndef GRADMESH_WORKER_RANK_CHECKPOINT_WEIGHTS_FILE_H_
#define GRADMESH_WORKER_RANK_CHECKPOINT_WEIGHTS_FILE_H_

#include <string>

#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/rank/executor/sharded_model.h"

// Loads a model's weights from safetensors files of whole variables. Each rank reads only its own
// slices.
namespace gradmesh::rank {

// Builds the task's model, loads the variables that `model.weights` has, converting their types,
// and initializes the rest. A variable that is indexed by a vocabulary is matched by word or class,
// not by position. If the task resumes from a checkpoint, the weights stay zero until that is
// restored.
absl::StatusOr<std::unique_ptr<ShardedModel>> LoadModel(FileSystem& files, const v1::Task& task,
                                                        const RankContext& context);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_CHECKPOINT_WEIGHTS_FILE_H_
