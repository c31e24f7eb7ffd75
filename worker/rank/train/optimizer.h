#ifndef GRADMESH_WORKER_RANK_TRAIN_OPTIMIZER_H_
#define GRADMESH_WORKER_RANK_TRAIN_OPTIMIZER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "gradmesh/v1/job.pb.h"
#include "worker/kernels/cpu/deferred_steps.h"
#include "worker/rank/parameters/shard.h"

namespace gradmesh::rank {

// Updates the trainable shards of one rank, and owns their slots.
class Optimizer {
 public:
  struct Entry {
    Shard* shard;
    // In the shape of the shard's trained part.
    std::vector<at::Tensor> state;
    size_t group;
    double weight_decay;
    // For slots in bfloat16: the key of their rounding, and the shard's Runs on the device.
    uint64_t rounding_key;
    at::Tensor runs;
    // Null unless it is a table whose rows may lag behind.
    kernels::DeferredSteps* deferred = nullptr;
  };

  Optimizer(const v1::JobSpec& spec, const RankContext& context, const Shards& shards);

  // All ranks must call these two together. The first gives a gradient for each entry.
  absl::StatusOr<std::vector<Gradient>> TakeGradients();
  // Makes the update with this number, counted from 1. Returns this rank's part of the penalties
  // before it, as a float64 scalar, but for the late ones.
  absl::StatusOr<at::Tensor> Apply(const std::vector<Gradient>& gradients, int64_t update);
  // The same for a step that makes no update.
  at::Tensor Skip();

  // Brings all rows of all tables up to date.
  void FlushDeferredSteps();
  // A row's penalty is known only once it has taken the step. This gives this rank's part of those
  // for each further step that all rows have taken; all ranks get equally many.
  bool has_late_penalties() const { return has_late_penalties_; }
  std::vector<double> TakeLatePenalties() { return std::exchange(late_penalties_, {}); }

  // This rank's part of the squared norm of all gradients, as a float64 scalar.
  at::Tensor SumOfSquares(const std::vector<Gradient>& gradients) const;
  double LearningRate(int64_t update) const;

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  using Targets = std::vector<kernels::UpdateTarget>;

  // Whether a step leaves the rows of a table that it has no gradient for as they are.
  bool SkipsUntouchedRows(const Entry& entry) const;
  bool MayDefer(const Entry& entry) const;
  void CollectLatePenalties();
  kernels::UpdateTarget TargetOf(const Entry& entry, const Gradient& gradient, double learning_rate,
                                 int64_t update) const;
  // The targets of one group, or of all; if `once`, only those that count in a sum over ranks.
  Targets Select(const Targets& targets, std::optional<size_t> group, bool once) const;
  // These two point the targets at norms over all ranks, and return the tensor that holds those.
  absl::StatusOr<at::Tensor> MeasureGradients(Targets& targets) const;
  absl::StatusOr<at::Tensor> MeasureSteps(std::span<const kernels::UpdateStep> settings,
                                          Targets& targets) const;

  const v1::OptimizerSpec& spec_;
  const RankContext& context_;
  const Device& device_;
  const Shards& shards_;
  std::vector<v1::OptimizerSpec> groups_;
  std::vector<Entry> entries_;
  bool has_late_penalties_ = false;
  std::vector<double> late_penalties_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_OPTIMIZER_H_
