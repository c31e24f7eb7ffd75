#ifndef GRADMESH_WORKER_RANK_TRAIN_LOSS_DIVISORS_H_
#define GRADMESH_WORKER_RANK_TRAIN_LOSS_DIVISORS_H_

#include <cstdint>
#include <vector>

#include "worker/rank/executor/sharded_model.h"

namespace gradmesh::rank {

// The divisors of a step's losses, over all its ranks and micro-batches.
class LossDivisors {
 public:
  // All ranks must call this together. It runs only the nodes that make masks and weights.
  static absl::StatusOr<LossDivisors> Find(ShardedModel& model, const RankContext& context,
                                           const std::vector<Batch>& batches, uint64_t random_key);

  // The gradient of the whole step's objective, times `scale`, with respect to the losses of one
  // pass.
  Gradients LossGradients(const Tape& tape, double scale) const;

 private:
  explicit LossDivisors(const v1::Graph& graph) : graph_(&graph) {}

  const v1::Graph* graph_;
  at::Tensor counted_;  // For each objective. Not defined if none depends on the data.
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_LOSS_DIVISORS_H_
