#ifndef GRADMESH_WORKER_RANK_TRAIN_LOSS_SCALER_H_
#define GRADMESH_WORKER_RANK_TRAIN_LOSS_SCALER_H_

#include <vector>

#include "gradmesh/v1/checkpoint.pb.h"
#include "worker/rank/parameters/shard.h"

namespace gradmesh::rank {

// Keeps float16 gradients from vanishing: the loss is scaled by as much as does not overflow.
class LossScaler {
 public:
  LossScaler(const v1::LossScaleSpec& spec, const RankContext& context)
      : spec_(spec), context_(context) {
    state_.set_scale(spec.initial_scale());
  }

  v1::LossScale& state() { return state_; }

  // Takes the scale out of a step's gradients, and moves it on. Returns whether they are finite on
  // every rank. All ranks must call this together, and it waits for their devices.
  absl::StatusOr<bool> Unscale(const std::vector<Gradient>& gradients, int64_t step);

 private:
  const v1::LossScaleSpec& spec_;
  const RankContext& context_;
  v1::LossScale state_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_LOSS_SCALER_H_
