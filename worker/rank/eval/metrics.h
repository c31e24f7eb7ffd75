#ifndef GRADMESH_WORKER_RANK_EVAL_METRICS_H_
#define GRADMESH_WORKER_RANK_EVAL_METRICS_H_

#include <span>

#include "ATen/core/Tensor.h"
#include "gradmesh/v1/job.pb.h"
#include "worker/rank/eval/metric_inputs.h"

// Each metric is computed in two stages. MetricSums turns a batch into a float64 vector of sums,
// which add up over batches and ranks, and MetricValue turns the totals into the metric.
namespace gradmesh::rank {

// Returns whether the metric is an exact AUC, with every score as a threshold. It has no sums that
// add up, so MetricValue takes the histograms of RankedScores instead.
inline bool NeedsRanking(const v1::Metric& metric) {
  return metric.has_auc() && !metric.auc().has_num_thresholds();
}

at::Tensor MetricSums(const v1::Metric& metric, const MetricInputs& inputs);
double MetricValue(const v1::Metric& metric, std::span<const double> sums);

// Returns the sum of `x` and its number of elements, as a float64 vector.
at::Tensor SumAndCount(const at::Tensor& x);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EVAL_METRICS_H_
