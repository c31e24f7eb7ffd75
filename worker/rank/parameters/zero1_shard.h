#ifndef GRADMESH_WORKER_RANK_PARAMETERS_ZERO1_SHARD_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_ZERO1_SHARD_H_

#include "worker/rank/parameters/dense_shard.h"

namespace gradmesh::rank {

// A replicated variable with sharded optimizer state (ZeRO-1). Each rank holds all the weights, but
// has state for and updates only an even share of them. Its GradientBucket reduce-scatters the
// gradient, and AllGatherUpdate spreads the new weights.
class Zero1Shard final : public DenseShard {
 public:
  using DenseShard::DenseShard;

  absl::StatusOr<Gradient> TakeGradient() override;
  Range trained_elements() const override {
    return EvenShare(box().elements(), context().world().size(), context().rank());
  }
  bool counts_in_sums() const override { return true; }
  absl::Status AllGatherUpdate() override;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_ZERO1_SHARD_H_
