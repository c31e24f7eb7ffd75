#include "worker/rank/eval/metrics.h"

#include <cmath>
#include <limits>

#include "ATen/TensorOperators.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/bucketize.h"
#include "ATen/ops/stack.h"

namespace gradmesh::rank {
namespace {

// Zeroes the rows of `x` that the inputs' mask excludes, whatever they hold.
at::Tensor Masked(const MetricInputs& inputs, const at::Tensor& x) {
  if (!inputs.mask.defined()) return x;
  std::vector<int64_t> shape(x.dim(), 1);
  shape[0] = -1;
  return x.masked_fill(inputs.mask.logical_not().view(shape), 0);
}

// Returns the sum of `part` where `whole` is true, and the number of those places.
at::Tensor Shares(const MetricInputs& inputs, const at::Tensor& part, const at::Tensor& whole) {
  const at::Tensor counted = Masked(inputs, whole);
  return at::stack(
      {part.masked_fill(counted.logical_not(), 0).sum(at::kDouble), counted.sum(at::kDouble)});
}

at::Tensor Mean(const MetricInputs& inputs, const at::Tensor& x) {
  if (!inputs.mask.defined()) return SumAndCount(x);
  return Shares(inputs, x, x.new_ones(x.sizes(), at::kBool));
}

// Returns two histograms, of the negatives and then of the positives. Bin i counts the predictions
// above exactly i of the inner thresholds.
at::Tensor Histograms(const v1::Metric::Auc& auc, const MetricInputs& inputs) {
  const int64_t bins = auc.num_thresholds() - 1;
  const at::Tensor thresholds =
      (at::arange(1, bins, inputs.prediction.options().dtype(at::kDouble)) / bins).to(at::kFloat);
  const at::Tensor bin =
      at::bucketize(inputs.prediction.contiguous(), thresholds) + (inputs.label != 0) * bins;
  const at::Tensor counts = Masked(inputs, bin.new_ones(bin.sizes()));
  return bin.new_zeros({2 * bins}).index_add_(0, bin.flatten(), counts.flatten()).to(at::kDouble);
}

// Returns the area under the ROC or the precision-recall curve. Between two thresholds, true and
// false positives grow in proportion, as in Davis and Goadrich's interpolation.
double AreaUnder(const v1::Metric::Auc& auc, std::span<const double> histograms) {
  const size_t bins = histograms.size() / 2;
  double area = 0;
  double true_above = 0;
  double false_above = 0;
  for (size_t bin = bins; bin-- > 0;) {
    const double negatives = histograms[bin];
    const double positives = histograms[bins + bin];
    if (auc.curve() == "ROC") {
      area += negatives * (true_above + positives / 2);
    } else {
      const double above = true_above + false_above;
      const double slope = Ratio(positives, positives + negatives);
      const double growth = above == 0 ? 0 : std::log1p((positives + negatives) / above);
      area += slope * (positives + (true_above - slope * above) * growth);
    }
    true_above += positives;
    false_above += negatives;
  }
  return Ratio(area, auc.curve() == "ROC" ? true_above * false_above : true_above);
}

}  // namespace

at::Tensor SumAndCount(const at::Tensor& x) {
  at::Tensor sums = x.new_full({2}, x.numel(), x.options().dtype(at::kDouble));
  sums[0] = x.sum(at::kDouble);
  return sums;
}

at::Tensor MetricSums(const v1::Metric& metric, const MetricInputs& inputs) {
  const auto& [prediction, scores, label, mask, picks_one_class] = inputs;
  const auto classes = [&] {
    return label.dim() == 1 ? label.unsqueeze(1) : label.argmax(1, /*keepdim=*/true);
  };
  switch (metric.kind_case()) {
    case v1::Metric::kRmse:
      return Mean(inputs, (prediction - label).square());
    case v1::Metric::kMae:
      return Mean(inputs, (prediction - label).abs());
    case v1::Metric::kAuc:
      return Histograms(metric.auc(), inputs);
    case v1::Metric::kPrecision:
      return Shares(inputs, IsPositive(label), prediction > metric.precision().thresholds());
    case v1::Metric::kRecall:
      return Shares(inputs, prediction > metric.recall().thresholds(), IsPositive(label));
    case v1::Metric::kTopKAccuracy:
      return Mean(inputs, (prediction > prediction.gather(1, classes())).sum(1) <
                              metric.top_k_accuracy().k());
    case v1::Metric::kPerplexity: {
      const at::Tensor log_p = (prediction / prediction.sum(1, /*keepdim=*/true))
                                   .clamp_min(std::numeric_limits<float>::min())
                                   .log();
      return Mean(inputs, label.dim() == 1 ? -log_p.gather(1, classes()) : -(log_p * label).sum(1));
    }
    case v1::Metric::kAccuracy:
    default:
      break;
  }
  return Mean(inputs, picks_one_class ? prediction.argmax(1, /*keepdim=*/true) == classes()
                                      : (prediction > 0.5) == IsPositive(label));
}

double MetricValue(const v1::Metric& metric, std::span<const double> sums) {
  if (metric.has_auc()) return AreaUnder(metric.auc(), sums);
  const double mean = Ratio(sums[0], sums[1]);
  return metric.has_rmse() ? std::sqrt(mean) : metric.has_perplexity() ? std::exp(mean) : mean;
}

}  // namespace gradmesh::rank
