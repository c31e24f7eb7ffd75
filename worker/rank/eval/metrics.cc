#include "worker/rank/eval/metrics.h"

#include <cmath>
#include <limits>

#include "ATen/TensorOperators.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/bucketize.h"
#include "ATen/ops/log_sigmoid.h"
#include "ATen/ops/stack.h"
#include "worker/rank/eval/f_score.h"

namespace gradmesh::rank {
namespace {

// Keras keeps probabilities, divisors and the arguments of logarithms this far from 0.
constexpr double kKerasEpsilon = 1e-7;

// Returns the weighted sum of `part` where `whole` is true, and the weight of those places.
at::Tensor Shares(const MetricInputs& inputs, const at::Tensor& part, const at::Tensor& whole) {
  return at::stack({inputs.Weighted(part & whole).sum(), inputs.Weighted(whole).sum()});
}

at::Tensor Mean(const MetricInputs& inputs, const at::Tensor& x) {
  return at::stack({inputs.Weighted(x).sum(), inputs.Weighted(x.new_ones(x.sizes())).sum()});
}

// Returns two histograms, of the negatives and then of the positives. Bin i counts the predictions
// above exactly i of the inner thresholds.
at::Tensor Histograms(const v1::Metric::Auc& auc, const MetricInputs& inputs) {
  const int64_t bins = auc.num_thresholds() - 1;
  const at::Tensor prediction = inputs.Probabilities().contiguous();
  const at::Tensor thresholds =
      (at::arange(1, bins, prediction.options().dtype(at::kDouble)) / bins).to(at::kFloat);
  const at::Tensor bin = at::bucketize(prediction, thresholds) + (inputs.label != 0) * bins;
  const at::Tensor counts = inputs.weights.expand_as(bin);
  return counts.new_zeros({2 * bins}).index_add_(0, bin.flatten(), counts.flatten());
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

// Returns the cross-entropy of each position, or of each binary unit. If the prediction holds
// probabilities, those below `least` count as `least`.
at::Tensor CrossEntropies(const MetricInputs& inputs, double smoothing, double least) {
  const at::Tensor& x = inputs.prediction;
  if (!inputs.picks_one_class) {
    const at::Tensor label = inputs.label * (1 - smoothing) + smoothing / 2;
    if (inputs.predicts_logits) return (1 - label) * x - at::log_sigmoid(x);
    const at::Tensor p = x.clamp(least, 1 - least);
    return -(label * p.log() + (1 - label) * (1 - p).log());
  }
  const at::Tensor log_p = inputs.predicts_logits
                               ? x.log_softmax(1)
                               : (x / x.sum(1, /*keepdim=*/true)).clamp_min(least).log();
  // A class that the model rules out has the logarithm -inf, which a label of 0 must cancel.
  const at::Tensor of_label =
      inputs.has_class_ids()
          ? log_p.gather(1, inputs.Classes())
          : (log_p * inputs.label).masked_fill_(inputs.label == 0, 0).sum(1, /*keepdim=*/true);
  if (smoothing == 0) return -of_label;
  return -(of_label * (1 - smoothing) + log_p.mean(1, /*keepdim=*/true) * smoothing);
}

at::Tensor CosineSimilarities(const at::Tensor& a, const at::Tensor& b) {
  const auto unit = [](const at::Tensor& x) {
    return x / x.square().sum(1, /*keepdim=*/true).sqrt().clamp_min(kKerasEpsilon);
  };
  return (unit(a) * unit(b)).sum(1, /*keepdim=*/true);
}

// Returns four sums for each unit: of the weights, the labels, their squares and the squared
// errors.
at::Tensor R2Sums(const MetricInputs& inputs) {
  const at::Tensor label = inputs.label.to(at::kDouble);
  const auto sum = [&](const at::Tensor& x) { return inputs.Weighted(x).sum(0); };
  return at::stack({sum(label.new_ones(label.sizes())), sum(label), sum(label.square()),
                    sum((inputs.Probabilities() - label).square())},
                   1)
      .flatten();
}

// As in scikit-learn, a unit with a constant label scores 1 if it has no error, and else 0.
double MeanR2(std::span<const double> sums) {
  double total = 0;
  double units = 0;
  for (; !sums.empty(); sums = sums.subspan(4), ++units) {
    const double spread = sums[2] - Ratio(sums[1] * sums[1], sums[0]);
    const bool is_constant = spread <= 1e-14 * sums[2];
    total += is_constant ? static_cast<double>(sums[3] == 0) : 1 - sums[3] / spread;
  }
  return Ratio(total, units);
}

}  // namespace

at::Tensor SumAndCount(const at::Tensor& x) {
  at::Tensor sums = x.new_full({2}, x.numel(), x.options().dtype(at::kDouble));
  sums[0] = x.sum(at::kDouble);
  return sums;
}

at::Tensor MetricSums(const v1::Metric& metric, const MetricInputs& inputs) {
  const at::Tensor& label = inputs.label;
  const auto errors = [&] { return inputs.Probabilities() - label; };
  const auto is_top = [&] {
    return inputs.prediction.argmax(1, /*keepdim=*/true) == inputs.Classes();
  };
  switch (metric.kind_case()) {
    case v1::Metric::kMse:
    case v1::Metric::kRmse:
      return Mean(inputs, errors().square());
    case v1::Metric::kMae:
      return Mean(inputs, errors().abs());
    case v1::Metric::kMape:
      return Mean(inputs, 100 * errors().abs() / label.abs().clamp_min(kKerasEpsilon));
    case v1::Metric::kMsle:
      return Mean(inputs, (inputs.Probabilities().clamp_min(kKerasEpsilon).log1p() -
                           label.clamp_min(kKerasEpsilon).log1p())
                              .square());
    case v1::Metric::kR2:
      return R2Sums(inputs);
    case v1::Metric::kCosineSimilarity:
      return Mean(inputs, CosineSimilarities(inputs.Probabilities(), label));
    case v1::Metric::kAuc:
      return Histograms(metric.auc(), inputs.AsBinary());
    case v1::Metric::kPrecision: {
      const MetricInputs binary = inputs.AsBinary();
      return Shares(binary, IsPositive(binary.label),
                    binary.Probabilities() > metric.precision().thresholds());
    }
    case v1::Metric::kRecall: {
      const MetricInputs binary = inputs.AsBinary();
      return Shares(binary, binary.Probabilities() > metric.recall().thresholds(),
                    IsPositive(binary.label));
    }
    case v1::Metric::kF1:
      return FScoreSums(metric.f1(), inputs);
    case v1::Metric::kTopKAccuracy: {
      const at::Tensor is_above = inputs.prediction > inputs.prediction.gather(1, inputs.Classes());
      return Mean(inputs, is_above.sum(1, /*keepdim=*/true) < metric.top_k_accuracy().k());
    }
    case v1::Metric::kPerplexity:
      return Mean(inputs, CrossEntropies(inputs, 0, std::numeric_limits<float>::min()));
    case v1::Metric::kCrossentropy:
      return Mean(inputs,
                  CrossEntropies(inputs, metric.crossentropy().label_smoothing(), kKerasEpsilon));
    case v1::Metric::kBinaryAccuracy:
      return Mean(inputs,
                  (inputs.Probabilities() > metric.binary_accuracy().thresholds()) == label);
    case v1::Metric::kCategoricalAccuracy:
      return Mean(inputs, is_top());
    case v1::Metric::kAccuracy:
    case v1::Metric::KIND_NOT_SET:
      break;
  }
  return Mean(inputs, inputs.picks_one_class ? is_top()
                                             : (inputs.Probabilities() > 0.5) == IsPositive(label));
}

double MetricValue(const v1::Metric& metric, std::span<const double> sums) {
  if (metric.has_auc()) return AreaUnder(metric.auc(), sums);
  if (metric.has_f1()) return FScoreValue(metric.f1(), sums);
  if (metric.has_r2()) return MeanR2(sums);
  const double mean = Ratio(sums[0], sums[1]);
  return metric.has_rmse() ? std::sqrt(mean) : metric.has_perplexity() ? std::exp(mean) : mean;
}

}  // namespace gradmesh::rank
