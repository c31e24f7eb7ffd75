#ifndef GRADMESH_WORKER_RANK_TRAIN_TRAINING_STATE_H_
#define GRADMESH_WORKER_RANK_TRAIN_TRAINING_STATE_H_

#include <vector>

#include "gradmesh/v1/task.pb.h"
#include "worker/rank/checkpoint/state_part.h"
#include "worker/rank/train/early_stopping.h"
#include "worker/rank/train/trainer.h"

namespace gradmesh::rank {

// Lists the tensors that a checkpoint holds of this rank: the weights, the best weights so far, and
// the optimizer state. The parts are views, so deferred steps must have been flushed.
std::vector<StatePart> StateOf(const Trainer& trainer, const EarlyStopping& stopping);

// Loads those tensors and `state` from the task's checkpoint. If the job monitors another metric
// than the checkpoint's job did, early stopping starts afresh.
absl::Status RestoreTrainingState(FileSystem& files, const v1::Task& task,
                                  const RankContext& context, const Trainer& trainer,
                                  EarlyStopping& stopping, v1::TrainingState& state);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_TRAINING_STATE_H_
