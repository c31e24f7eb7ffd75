#ifndef GRADMESH_WORKER_RANK_TRAIN_SCORES_H_
#define GRADMESH_WORKER_RANK_TRAIN_SCORES_H_

#include <map>
#include <span>
#include <vector>

#include "gradmesh/v1/metrics.pb.h"
#include "worker/rank/executor/model.h"
#include "worker/rank/train/ranked_scores.h"

namespace gradmesh::rank {

// The divisors of a step's losses, over all its ranks and micro-batches.
class Divisors {
 public:
  // All ranks must call this together. It runs only the nodes that make masks and weights.
  static absl::StatusOr<Divisors> Find(Model& model, const RankContext& context,
                                       const std::vector<Batch>& batches, uint64_t random_key);

  // The gradient of the whole step's objective, times `scale`, with respect to the losses of one
  // pass.
  Gradients LossGradients(const Tape& tape, double scale) const;

 private:
  explicit Divisors(const v1::Graph& graph) : graph_(&graph) {}

  const v1::Graph* graph_;
  at::Tensor counted_;  // For each objective. Not defined if none depends on the data.
};

// Collects losses, and in an evaluation metrics, as sums that add up over batches and ranks to
// those of the whole. They stay on the device until the end.
class Scores {
 public:
  Scores(const v1::Graph& graph, const RankContext& context, bool training)
      : graph_(graph), context_(context), training_(training) {}

  absl::Status Add(const Tape& tape);

  // All ranks must call this together, each with its part of the penalties, after at least one Add.
  // `extra_sums` are float64 scalars that are summed over the ranks at no further cost.
  absl::Status Finish(const at::Tensor& penalty, const std::vector<at::Tensor>& extra_sums = {});
  // Waits for the device, if it has not come so far. The first entry is "loss".
  absl::StatusOr<v1::EvalRecord> Read() const;
  // After Read.
  std::span<const double> extra_sums() const {
    return std::span(DataOf<double>(totals_.host), totals_.host.numel()).last(extra_sum_count_);
  }

 private:
  at::Tensor LossSums(const v1::Objective& objective, const Tape& tape) const;

  const v1::Graph& graph_;
  const RankContext& context_;
  const bool training_;
  // For each objective, its loss and then its metrics: a float64 vector for each.
  std::vector<at::Tensor> sums_;
  // For the metrics that need a ranking, by their position in `sums_`. That sum is their value.
  std::map<size_t, std::pair<const v1::Metric*, RankedScores>> rankings_;
  size_t extra_sum_count_ = 0;
  Download totals_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_SCORES_H_
