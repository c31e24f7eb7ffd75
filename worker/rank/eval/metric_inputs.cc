#include "worker/rank/eval/metric_inputs.h"

#include "ATen/TensorOperators.h"

namespace gradmesh::rank {

MetricInputs MetricInputs::Of(const v1::Objective& objective, const v1::Metric& metric,
                              const Tape& tape) {
  const at::Tensor prediction = tape.At(objective.prediction());
  const auto positions = [&](const at::Tensor& x) { return x.flatten(0, prediction.dim() - 2); };
  MetricInputs inputs;
  inputs.prediction = positions(prediction);
  inputs.scores =
      objective.has_logits() ? positions(tape.At(objective.logits())) : inputs.prediction;
  inputs.label = positions(tape.At(objective.label()));
  inputs.picks_one_class = objective.picks_one_class();
  inputs.predicts_logits = objective.predicts_logits();

  const int64_t count = inputs.prediction.size(0);
  const auto by_position = [&](const at::Tensor& x) {
    return x.reshape({count, count == 0 ? 1 : x.numel() / count});
  };
  inputs.mask = objective.has_mask() ? by_position(tape.At(objective.mask()))
                                     : prediction.new_ones({count, 1}, at::kBool);
  inputs.weights = inputs.mask.to(at::kDouble);
  if (metric.weighted() && objective.has_eval_sample_weight()) {
    const at::Tensor weights = tape.At(objective.eval_sample_weight());
    inputs.weights = inputs.weights * by_position(weights.expand_as(tape.At(objective.losses())));
  }
  return inputs;
}

at::Tensor MetricInputs::Probabilities() const {
  if (!predicts_logits) return prediction;
  return picks_one_class ? prediction.softmax(1) : prediction.sigmoid();
}

at::Tensor MetricInputs::Classes() const {
  // An ignored label, such as -100, is no valid index.
  return has_class_ids() ? label.clamp(0, prediction.size(1) - 1).unsqueeze(1)
                         : label.argmax(1, /*keepdim=*/true);
}

at::Tensor MetricInputs::Weighted(const at::Tensor& x) const {
  const at::Tensor factors = weights.size(1) > x.size(1) ? weights.amax(1, true) : weights;
  return (x * factors).masked_fill_(factors == 0, 0);
}

MetricInputs MetricInputs::AsBinary() const {
  if (!picks_one_class) return *this;
  MetricInputs binary = *this;
  binary.picks_one_class = binary.predicts_logits = false;
  // The logits of a softmax cannot be compared between positions, as each may have any offset.
  binary.prediction = binary.scores = Probabilities();
  if (!has_class_ids()) return binary;
  binary.prediction = binary.prediction.narrow(1, 1, 1);
  binary.scores = prediction.narrow(1, 1, 1) - prediction.narrow(1, 0, 1);
  binary.label = Classes().to(at::kFloat);
  return binary;
}

}  // namespace gradmesh::rank
