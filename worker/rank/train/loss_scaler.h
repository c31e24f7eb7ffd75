#ifndef GRADMESH_WORKER_RANK_TRAIN_LOSS_SCALER_H_
#define GRADMESH_WORKER_RANK_TRAIN_LOSS_SCALER_H_

#include <vector>

#include "gradmesh/v1/checkpoint.pb.h"
#include "worker/rank/parameters/shard.h"

namespace gradmesh::rank {

// Dynamic loss scaling for mixed_float16, like PyTorch's GradScaler. The loss is scaled up so that
// small gradients do not underflow. The scale halves after an overflow, and doubles after a run of
// finite steps.
class LossScaler {
 public:
  LossScaler(const v1::LossScaleSpec& spec, const RankContext& context)
      : spec_(spec), context_(context) {
    state_.set_scale(spec.initial_scale());
  }

  v1::LossScale& state() { return state_; }

  // Divides a step's gradients by the scale, and updates the scale. Returns whether they are finite
  // on every rank, or OUT_OF_RANGE if no scale helps. All ranks must call this together, and it
  // waits for their devices.
  absl::StatusOr<bool> Unscale(const std::vector<Gradient>& gradients, int64_t step);

 private:
  const v1::LossScaleSpec& spec_;
  const RankContext& context_;
  v1::LossScale state_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_LOSS_SCALER_H_
