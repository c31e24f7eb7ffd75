#ifndef GRADMESH_WORKER_RANK_EVAL_METRIC_ACCUMULATOR_H_
#define GRADMESH_WORKER_RANK_EVAL_METRIC_ACCUMULATOR_H_

#include <map>
#include <span>
#include <vector>

#include "gradmesh/v1/metrics.pb.h"
#include "worker/rank/eval/ranked_scores.h"
#include "worker/rank/executor/sharded_model.h"

namespace gradmesh::rank {

// Collects losses, and in an evaluation metrics, as sums that add up over batches and ranks to
// those of the whole. They stay on the device until the end.
class MetricAccumulator {
 public:
  MetricAccumulator(const v1::Graph& graph, const RankContext& context, bool training)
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

#endif  // GRADMESH_WORKER_RANK_EVAL_METRIC_ACCUMULATOR_H_
