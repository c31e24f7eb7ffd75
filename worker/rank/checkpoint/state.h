#ifndef GRADMESH_WORKER_RANK_CHECKPOINT_STATE_H_
#define GRADMESH_WORKER_RANK_CHECKPOINT_STATE_H_

#include <vector>

#include "common/checkpoint/files.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/rank/train/early_stopping.h"
#include "worker/rank/train/trainer.h"

// The tensors of a rank that decide the future, as boxes of global ones.
namespace gradmesh::rank {

struct StatePart {
  checkpoint::Piece piece;
  // One dimension, over the memory that training uses.
  at::Tensor values;
  // Of the ranks that hold this same part, just one saves it.
  bool is_ours_to_save;
  bool must_be_finite;
};

std::vector<StatePart> StateOf(const Trainer& trainer, const EarlyStopping& stopping);

// Fills the trainer, `stopping` and the state that it counts in from the task's checkpoint.
absl::Status Restore(FileSystem& files, const v1::Task& task, const RankContext& context,
                     const Trainer& trainer, EarlyStopping& stopping, v1::TrainingState& state);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_CHECKPOINT_STATE_H_
