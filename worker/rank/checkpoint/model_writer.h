#ifndef GRADMESH_WORKER_RANK_CHECKPOINT_MODEL_WRITER_H_
#define GRADMESH_WORKER_RANK_CHECKPOINT_MODEL_WRITER_H_

#include "common/checkpoint/model_files.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/lease/rank_reporter.h"
#include "worker/rank/executor/sharded_model.h"

namespace gradmesh::rank {

// Writes the trained model into the attempt's folder. All ranks must call this together, and
// `description` is empty except on rank 0. Each file has one writer, to which the other ranks send
// their shards a few megabytes at a time.
//
// While the storage is full or away, this keeps trying for `recovery.save_timeout`. It returns
// OUT_OF_RANGE if a trainable variable is not finite.
absl::Status SaveModel(FileSystem& files, const v1::Task& task, const RankContext& context,
                       const Shards& shards, const checkpoint::Description& description,
                       RankReporter& reporter);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_CHECKPOINT_MODEL_WRITER_H_
