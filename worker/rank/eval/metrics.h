#ifndef GRADMESH_WORKER_RANK_EVAL_METRICS_H_
#define GRADMESH_WORKER_RANK_EVAL_METRICS_H_

#include <span>

#include "ATen/core/Tensor.h"
#include "gradmesh/v1/job.pb.h"

// A metric is a float64 vector of sums, which add up over batches and ranks, and a value made of
// it.
namespace gradmesh::rank {

struct MetricInputs {
  // These have one row for each loss.
  at::Tensor prediction;
  // In the order of the predictions, but without the ties that rounding a sigmoid makes.
  at::Tensor scores;
  at::Tensor label;
  // Which rows count; all if it is not defined. Picking them out would make the host wait to learn
  // how many they are.
  at::Tensor mask;
  bool picks_one_class;
};

// A soft label counts as the class that it is nearer to.
inline at::Tensor IsPositive(const at::Tensor& label) { return label.gt(0.5); }

// An AUC with every score as a threshold has no sums that add up. Its value is made of the
// histograms of RankedScores instead.
inline bool NeedsRanking(const v1::Metric& metric) {
  return metric.has_auc() && !metric.auc().has_num_thresholds();
}

at::Tensor MetricSums(const v1::Metric& metric, const MetricInputs& inputs);
double MetricValue(const v1::Metric& metric, std::span<const double> sums);

// {sum, count}
at::Tensor SumAndCount(const at::Tensor& x);

// 0 where there is nothing to divide by.
inline double Ratio(double a, double b) { return b == 0 ? 0 : a / b; }

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EVAL_METRICS_H_
