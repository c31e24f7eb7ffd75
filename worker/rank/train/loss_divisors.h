#ifndef GRADMESH_WORKER_RANK_TRAIN_LOSS_DIVISORS_H_
#define GRADMESH_WORKER_RANK_TRAIN_LOSS_DIVISORS_H_

#include <cstdint>
#include <vector>

#include "worker/rank/executor/sharded_model.h"

namespace gradmesh::rank {

// The counts by which a step's losses are divided, over all its ranks and micro-batches. They
// depend only on the data, so they are known before the first backward pass, and gradients need
// only be summed.
class LossDivisors {
 public:
  // Computes the divisors by running only the nodes that make masks and sample weights. All ranks
  // must call this together.
  static absl::StatusOr<LossDivisors> Find(ShardedModel& model, const RankContext& context,
                                           const std::vector<Batch>& batches, uint64_t random_key);

  // Returns what gives the gradients of the whole step's objective, times `scale`. It must not
  // outlive this object.
  LossSeeder Seeder(double scale) const;

 private:
  LossDivisors(const v1::Graph& graph, const Device& device) : graph_(&graph), device_(&device) {}

  const v1::Graph* graph_;
  const Device* device_;
  // This has a count for each objective, and is undefined if no divisor depends on the data.
  at::Tensor counted_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_LOSS_DIVISORS_H_
