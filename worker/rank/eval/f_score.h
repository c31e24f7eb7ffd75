#ifndef GRADMESH_WORKER_RANK_EVAL_F_SCORE_H_
#define GRADMESH_WORKER_RANK_EVAL_F_SCORE_H_

#include <span>

#include "gradmesh/v1/job.pb.h"
#include "worker/rank/eval/metric_inputs.h"

// The two stages of the metric `f1`; see metrics.h. The frontend has filled in its `average`.
namespace gradmesh::rank {

at::Tensor FScoreSums(const v1::Metric::FScore& score, const MetricInputs& inputs);
double FScoreValue(const v1::Metric::FScore& score, std::span<const double> sums);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EVAL_F_SCORE_H_
