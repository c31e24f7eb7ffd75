#ifndef GRADMESH_WORKER_RANK_TRAIN_OPTIMIZER_H_
#define GRADMESH_WORKER_RANK_TRAIN_OPTIMIZER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "gradmesh/v1/job.pb.h"
#include "worker/kernels/cpu/deferred_steps.h"
#include "worker/rank/parameters/shard.h"

namespace gradmesh::rank {

// Updates the trainable shards of one rank, and owns their optimizer state. It also applies
// gradient clipping, weight decay and L1 and L2 penalties. The formulas are in
// worker/kernels/update_rules.inc. The constructor's arguments must outlive it.
class Optimizer {
 public:
  // One trainable variable.
  struct Entry {
    Shard* shard;
    // The optimizer state, such as Adam's moments, has the shape of the shard's trained part.
    std::vector<at::Tensor> state;
    size_t group;
    double weight_decay;
    // State in bfloat16 needs a key for its stochastic rounding, and a copy on the device of
    // where the shard lies in the whole variable (see Runs in common/base/box.h).
    uint64_t rounding_key;
    at::Tensor runs;
    // This is null unless the shard is an embedding table whose rows may lag behind.
    kernels::DeferredSteps* deferred = nullptr;
  };

  Optimizer(const v1::JobSpec& spec, const RankContext& context, const Shards& shards);

  // Returns each entry's gradient, summed over the ranks. All ranks must call this together.
  absl::StatusOr<std::vector<Gradient>> TakeGradients();
  // Applies the update with this number, counted from 1. All ranks must call this together. Returns
  // this rank's part of the penalties before the update, as a float64 scalar. Those of deferred
  // rows come from TakeLatePenalties instead.
  absl::StatusOr<at::Tensor> Apply(const std::vector<Gradient>& gradients, int64_t update);
  // Takes the place of Apply in a step that makes no update, and returns this rank's part of all
  // penalties.
  at::Tensor Skip();

  // Brings all rows of all embedding tables up to date; see kernels::DeferredSteps.
  void FlushDeferredSteps();
  // A deferred row's penalty is known only once the row has taken the step, so it is called late.
  // TakeLatePenalties returns this rank's part for each step that all rows have taken since the
  // last call. All ranks get equally many.
  bool has_late_penalties() const { return has_late_penalties_; }
  std::vector<double> TakeLatePenalties() { return std::exchange(late_penalties_, {}); }

  // Returns this rank's part of the squared norm of all gradients, as a float64 scalar.
  at::Tensor SumOfSquares(const std::vector<Gradient>& gradients) const;
  double LearningRate(int64_t update) const;

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  using Targets = std::vector<kernels::UpdateTarget>;

  // Returns whether a step leaves unchanged the rows of an embedding table that got no gradient.
  bool SkipsUntouchedRows(const Entry& entry) const;
  bool MayDefer(const Entry& entry) const;
  void CollectLatePenalties();
  kernels::UpdateTarget TargetOf(const Entry& entry, const Gradient& gradient, double learning_rate,
                                 int64_t update) const;
  // Returns the targets of one parameter group, or of all. With `once`, it keeps only those that
  // count in a sum over ranks.
  Targets Select(const Targets& targets, std::optional<size_t> group, bool once) const;
  // These two compute norms over all ranks, for clipping and for LAMB, and point the targets at
  // them. The returned tensor holds the norms, and must be kept until the update has been launched.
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
