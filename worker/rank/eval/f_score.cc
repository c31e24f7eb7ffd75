#include "worker/rank/eval/f_score.h"

#include <cstdint>

#include "ATen/TensorOperators.h"
#include "ATen/ops/stack.h"

namespace gradmesh::rank {
namespace {

// The sums are a table with these columns, and a row for each class. A macro average leaves out the
// classes whose kOccurrences are 0.
enum CountColumn : uint8_t { kTruePositives, kPredicted, kActual, kOccurrences, kCountColumns };

// Counts by index, since a one-hot matrix would be as large as a language model's logits.
at::Tensor CountClasses(const MetricInputs& inputs, const at::Tensor& predicted,
                        const at::Tensor& actual, int64_t classes) {
  const auto count = [&](const at::Tensor& ids, const at::Tensor& amounts) {
    return amounts.new_zeros({classes}).index_add_(0, ids.flatten(), amounts.flatten());
  };
  const at::Tensor unmasked = inputs.mask.to(at::kDouble);
  return at::stack(
      {count(actual, inputs.Weighted(predicted == actual)), count(predicted, inputs.weights),
       count(actual, inputs.weights), count(predicted, unmasked) + count(actual, unmasked)},
      1);
}

// Counts each unit as a class of its own.
at::Tensor CountUnits(const MetricInputs& inputs, const at::Tensor& predicted,
                      const at::Tensor& actual) {
  const at::Tensor hits = inputs.Weighted(actual * predicted).sum(0);
  return at::stack({hits, inputs.Weighted(predicted).sum(0), inputs.Weighted(actual).sum(0),
                    hits.new_ones(hits.sizes())},
                   1);
}

at::Tensor CountForFScore(const v1::Metric::FScore& score, const MetricInputs& inputs) {
  const at::Tensor& prediction = inputs.prediction;
  const int64_t units = prediction.size(1);
  const bool follows_keras = score.convention() == "keras";
  if (!score.has_threshold() && inputs.picks_one_class &&
      (!follows_keras || inputs.has_class_ids())) {
    at::Tensor counts =
        CountClasses(inputs, prediction.argmax(1, /*keepdim=*/true), inputs.Classes(), units);
    if (follows_keras) counts.select(1, kOccurrences).fill_(1);
    return counts;
  }
  const at::Tensor predicted =
      follows_keras && !score.has_threshold()
          ? prediction >= prediction.amax(1, /*keepdim=*/true)
          : inputs.Probabilities() > (score.has_threshold() ? score.threshold() : 0.5);
  at::Tensor actual = follows_keras ? inputs.label : IsPositive(inputs.label);
  if (inputs.has_class_ids()) {
    actual = predicted.new_zeros(predicted.sizes()).scatter_(1, inputs.Classes(), 1);
  }
  return CountUnits(inputs, predicted, actual);
}

}  // namespace

at::Tensor FScoreSums(const v1::Metric::FScore& score, const MetricInputs& inputs) {
  const bool is_binary = score.average() == "binary";
  // To scikit-learn, one binary score stands for two classes.
  if (inputs.prediction.size(1) == 1 && !inputs.picks_one_class && !is_binary &&
      score.convention() != "keras") {
    const at::Tensor predicted =
        inputs.Probabilities() > (score.has_threshold() ? score.threshold() : 0.5);
    const at::Tensor counts =
        CountClasses(inputs, predicted.to(at::kLong), IsPositive(inputs.label).to(at::kLong), 2);
    return score.average() == "micro" ? counts.sum(0) : counts.flatten();
  }
  const at::Tensor counts = CountForFScore(score, inputs);
  if (is_binary && inputs.picks_one_class) return counts[1];
  return is_binary || score.average() == "micro" ? counts.sum(0) : counts.flatten();
}

double FScoreValue(const v1::Metric::FScore& score, std::span<const double> sums) {
  const double beta_squared = score.beta() * score.beta();
  double total = 0;
  double weights = 0;
  for (; !sums.empty(); sums = sums.subspan(kCountColumns)) {
    if (sums[kOccurrences] == 0) continue;
    const double weight = score.average() == "weighted" ? sums[kActual] : 1;
    total += weight * Ratio((1 + beta_squared) * sums[kTruePositives],
                            beta_squared * sums[kActual] + sums[kPredicted]);
    weights += weight;
  }
  return Ratio(total, weights);
}

}  // namespace gradmesh::rank
