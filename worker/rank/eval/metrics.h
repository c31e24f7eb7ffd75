#ifndef GRADMESH_WORKER_RANK_EVAL_METRICS_H_
#define GRADMESH_WORKER_RANK_EVAL_METRICS_H_

#include <span>

#include "ATen/core/Tensor.h"
#include "gradmesh/v1/job.pb.h"

// Each metric is computed in two stages. MetricSums turns a batch into a float64 vector of sums,
// which add up over batches and ranks, and MetricValue turns the totals into the metric.
namespace gradmesh::rank {

// The predictions and labels of one objective in one batch.
struct MetricInputs {
  // Each tensor has one row for each element of the loss.
  at::Tensor prediction;
  // The scores rank like the predictions, but lack the ties that rounding a sigmoid makes.
  at::Tensor scores;
  at::Tensor label;
  // The mask says which rows count; if it is undefined, all do. Selecting those rows instead would
  // make the host wait for their number.
  at::Tensor mask;
  bool picks_one_class;
};

// A soft label counts as the class that it is nearer to.
inline at::Tensor IsPositive(const at::Tensor& label) { return label.gt(0.5); }

// Returns whether the metric is an exact AUC, with every score as a threshold. It has no sums that
// add up, so MetricValue takes the histograms of RankedScores instead.
inline bool NeedsRanking(const v1::Metric& metric) {
  return metric.has_auc() && !metric.auc().has_num_thresholds();
}

at::Tensor MetricSums(const v1::Metric& metric, const MetricInputs& inputs);
double MetricValue(const v1::Metric& metric, std::span<const double> sums);

// Returns the sum of `x` and its number of elements, as a float64 vector.
at::Tensor SumAndCount(const at::Tensor& x);

// Returns a / b, or 0 if `b` is 0.
inline double Ratio(double a, double b) { return b == 0 ? 0 : a / b; }

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EVAL_METRICS_H_
