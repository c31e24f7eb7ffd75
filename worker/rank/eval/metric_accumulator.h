#ifndef GRADMESH_WORKER_RANK_EVAL_METRIC_ACCUMULATOR_H_
#define GRADMESH_WORKER_RANK_EVAL_METRIC_ACCUMULATOR_H_

#include <map>
#include <span>
#include <vector>

#include "gradmesh/v1/metrics.pb.h"
#include "worker/rank/eval/ranked_scores.h"
#include "worker/rank/executor/sharded_model.h"

namespace gradmesh::rank {

// Accumulates the losses of a training step, or the losses and metrics of an evaluation, over
// batches and ranks. It keeps sums, not means, so the result does not depend on how rows are
// divided. Call Add for each micro-batch, then Finish, then Read. The sums stay on the device until
// Finish.
class MetricAccumulator {
 public:
  MetricAccumulator(const v1::Graph& graph, const RankContext& context, bool training)
      : graph_(graph), context_(context), training_(training) {}

  absl::Status Add(const Tape& tape);

  // All-reduces the sums and starts their download. All ranks must call this together, each with
  // its part of the penalties, after at least one Add. `extra_sums` are float64 scalars that ride
  // in the same all-reduce.
  absl::Status Finish(const at::Tensor& penalty, const std::vector<at::Tensor>& extra_sums = {});
  // Waits for the download, and returns the results. The first entry is "loss".
  absl::StatusOr<v1::EvalRecord> Read() const;
  // Returns the totals of the extra sums. It is valid only after Read.
  std::span<const double> extra_sums() const {
    return std::span(DataOf<double>(totals_.host), totals_.host.numel()).last(extra_sum_count_);
  }

 private:
  at::Tensor LossSums(const v1::Objective& objective, const Tape& tape) const;

  const v1::Graph& graph_;
  const RankContext& context_;
  const bool training_;
  // Each objective has a float64 vector for its loss, and then one for each of its metrics.
  std::vector<at::Tensor> sums_;
  // The exact AUCs are keyed by their position in `sums_`, where Finish puts their values.
  std::map<size_t, std::pair<const v1::Metric*, RankedScores>> rankings_;
  size_t extra_sum_count_ = 0;
  Download totals_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EVAL_METRIC_ACCUMULATOR_H_
