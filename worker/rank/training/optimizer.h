#ifndef GRADMESH_WORKER_RANK_TRAINING_OPTIMIZER_H_
#define GRADMESH_WORKER_RANK_TRAINING_OPTIMIZER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "gradmesh/v1/job.pb.h"
#include "worker/rank/variables/shard.h"

namespace gradmesh::rank {

// Updates the trainable shards of one rank, and owns their slots.
class Optimizer {
 public:
  struct Entry {
    Shard* shard;
    // In the shape of the shard's trained part.
    std::vector<at::Tensor> slots;
    size_t group;
    double weight_decay;
    // For slots in bfloat16: the key of their rounding, and the shard's Runs on the device.
    uint64_t rounding_key;
    at::Tensor runs;
  };

  Optimizer(const v1::JobSpec& spec, const Site& site, const Shards& shards);

  // All ranks must call these two together. The first gives a gradient for each entry.
  absl::StatusOr<std::vector<Gradient>> TakeGradients();
  // Makes the update with this number, counted from 1. Returns this rank's part of the penalties
  // before it, as a float64 scalar.
  absl::StatusOr<at::Tensor> Apply(const std::vector<Gradient>& gradients, int64_t update);

  // This rank's part of the squared norm of all gradients, as a float64 scalar.
  at::Tensor SumOfSquares(const std::vector<Gradient>& gradients) const;
  double LearningRate(int64_t update) const;

  // This rank's part of the penalties of all weights as they are now.
  at::Tensor Penalty() const;

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  using Targets = std::vector<kernels::UpdateTarget>;

  kernels::UpdateTarget TargetOf(const Entry& entry, const Gradient& gradient, double learning_rate,
                                 int64_t update) const;
  // The targets of one group, or of all; if `once`, only those that count in a sum over ranks.
  Targets Select(const Targets& targets, std::optional<size_t> group, bool once) const;
  // These two point the targets at norms over all ranks, and return the tensor that holds those.
  absl::StatusOr<at::Tensor> MeasureGradients(Targets& targets) const;
  absl::StatusOr<at::Tensor> MeasureSteps(std::span<const kernels::UpdateStep> settings,
                                          Targets& targets) const;

  const v1::OptimizerSpec& spec_;
  const Site& site_;
  const Device& device_;
  std::vector<v1::OptimizerSpec> groups_;
  std::vector<Entry> entries_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAINING_OPTIMIZER_H_
