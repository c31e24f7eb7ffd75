#ifndef GRADMESH_WORKER_RANK_TRAIN_TRAINING_H_
#define GRADMESH_WORKER_RANK_TRAIN_TRAINING_H_

#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/lease/rank_reporter.h"
#include "worker/rank/executor/sharded_model.h"

namespace gradmesh::rank {

// Trains `model` for one attempt, and writes it into the attempt's folder. If the attempt is asked
// to stop, it ends at a checkpoint instead and `summary` says so. All ranks must call this
// together.
absl::Status RunTraining(FileSystem& files, const v1::Task& task, const RankContext& context,
                         ShardedModel& model, RankReporter& reporter, v1::RankSummary& summary);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_TRAINING_H_
