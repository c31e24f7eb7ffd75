#ifndef GRADMESH_WORKER_RANK_EVAL_METRIC_INPUTS_H_
#define GRADMESH_WORKER_RANK_EVAL_METRIC_INPUTS_H_

#include "ATen/core/Tensor.h"
#include "gradmesh/v1/program.pb.h"
#include "worker/rank/executor/sharded_model.h"

namespace gradmesh::rank {

// What one metric compares in one batch: N positions, such as rows or tokens, with C units each.
struct MetricInputs {
  // Reads the values of an objective that has metrics from the tape of an evaluation.
  static MetricInputs Of(const v1::Objective& objective, const v1::Metric& metric,
                         const Tape& tape);

  bool has_class_ids() const { return label.dim() == 1; }
  // Returns the prediction, after a softmax or a sigmoid if it holds logits.
  at::Tensor Probabilities() const;
  // Returns the right class of each position, as [N, 1].
  at::Tensor Classes() const;
  // Returns `x` times the weights, in float64. The result is 0 where the weight is, whatever `x`
  // holds there. `x` is [N, C], or [N, 1] for a value that belongs to a whole position.
  at::Tensor Weighted(const at::Tensor& x) const;
  // Turns each class of a softmax into a binary unit. The class ids of two classes give only one
  // unit, for which the second is positive. Other inputs stay as they are.
  MetricInputs AsBinary() const;

  // The prediction is [N, C].
  at::Tensor prediction;
  // The scores rank like the predictions, but lack the ties that rounding a sigmoid makes.
  at::Tensor scores;
  // The label is [N, C], or [N] for class ids.
  at::Tensor label;
  // The weights are float64, [N, 1] or [N, C], and 0 where the mask is. Selecting the unmasked
  // positions instead would make the host wait for their number.
  at::Tensor weights;
  // The mask is [N, 1] or [N, C], and true for what counts.
  at::Tensor mask;
  bool picks_one_class = false;
  bool predicts_logits = false;
};

// A soft label counts as the class that it is nearer to.
inline at::Tensor IsPositive(const at::Tensor& label) { return label.gt(0.5); }

// Returns a / b, or 0 if `b` is 0.
inline double Ratio(double a, double b) { return b == 0 ? 0 : a / b; }

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_EVAL_METRIC_INPUTS_H_
