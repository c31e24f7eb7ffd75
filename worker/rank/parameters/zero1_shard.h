#ifndef GRADMESH_WORKER_RANK_PARAMETERS_ZERO1_SHARD_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_ZERO1_SHARD_H_

#include "worker/rank/parameters/dense_shard.h"

namespace gradmesh::rank {

// A replica of which each rank updates one part.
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
