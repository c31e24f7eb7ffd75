#include "worker/rank/parameters/regularization.h"

namespace gradmesh::rank {

at::Tensor RegularizationPenalty(const Device& device, const Shards& shards) {
  at::Tensor penalty = device.Zeros({}, at::kDouble);
  for (const auto& shard : shards) {
    const v1::Variable& variable = shard->variable();
    if (!variable.trainable() || !IsPenalized(variable) || !shard->counts_in_sums()) continue;
    const at::Tensor part = shard->TrainedPartOf(shard->values());
    device.kernels().AddPenalty(device.stream(), DataOf<float>(part), part.numel(), variable.l1(),
                                variable.l2(), DataOf<double>(penalty));
  }
  return penalty;
}

}  // namespace gradmesh::rank
