#ifndef GRADMESH_WORKER_RANK_PARAMETERS_FSDP_SHARD_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_FSDP_SHARD_H_

#include "worker/rank/parameters/box_packer.h"
#include "worker/rank/parameters/dense_shard.h"

namespace gradmesh::rank {

// A fully sharded (FSDP) variable. It is all-gathered while a block uses it and freed afterwards,
// and AddGradient reduce-scatters each block's gradient.
class FsdpShard final : public DenseShard {
 public:
  FsdpShard(const v1::Variable& variable, const v1::VariablePlan& layout,
            const RankContext& context, at::ScalarType type);
  FsdpShard(const FsdpShard&) = delete;
  FsdpShard& operator=(const FsdpShard&) = delete;
  ~FsdpShard() override;

  absl::Status Prefetch() override;
  absl::Status Acquire() override;
  absl::Status AddGradient(at::Tensor gradient) override;

 private:
  const BoxPacker packer_;
  // This is the receive buffer of an all-gather in flight, and is otherwise undefined.
  at::Tensor arriving_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_FSDP_SHARD_H_
