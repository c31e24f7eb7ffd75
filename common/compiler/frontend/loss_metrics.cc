#include "common/compiler/frontend/loss_metrics.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/job/reflection.h"

namespace gradmesh {
namespace {

bool PicksOneClass(LabelKind labels) {
  return labels == LabelKind::kClassIds || labels == LabelKind::kClassProbabilities;
}

// Returns whether a metric depends on the numbers themselves, and not only on their differences.
bool ReadsLevels(const v1::Metric& metric) {
  return metric.has_mape() || metric.has_msle() || metric.has_cosine_similarity() ||
         metric.has_binary_accuracy() || metric.has_categorical_accuracy();
}

bool MeasuresNumbers(const v1::Metric& metric) {
  return metric.has_mse() || metric.has_rmse() || metric.has_mae() || metric.has_r2() ||
         metric.has_mape() || metric.has_msle() || metric.has_cosine_similarity();
}

std::string AverageOf(const v1::Metric::FScore& score, LabelKind labels, const Dim& units) {
  if (score.has_average()) return score.average();
  const bool is_binary = PicksOneClass(labels) ? units == 2 : units == 1 || units.varies();
  return is_binary ? "binary" : "macro";
}

// Returns what a metric needs and the loss lacks, or nothing.
std::string_view UnmetNeed(const v1::Metric& metric, LabelKind labels, const Dim& units) {
  constexpr std::string_view kFixedUnits = "a fixed number of classes or units";
  if (MeasuresNumbers(metric) || metric.has_binary_accuracy()) {
    if (labels == LabelKind::kClassIds) return "labels that are numbers, not classes";
    return metric.has_r2() && units.varies() ? kFixedUnits : "";
  }
  if (metric.has_categorical_accuracy()) return "";
  if (metric.has_top_k_accuracy() || metric.has_perplexity()) {
    return PicksOneClass(labels) ? "" : "a categorical cross-entropy";
  }
  if (labels == LabelKind::kNumbers) return "a cross-entropy";
  if (metric.has_accuracy() || metric.has_crossentropy()) return "";
  if (!metric.has_f1()) {
    if (labels != LabelKind::kClassIds || units == 2) return "";
    return "two classes, or labels of 0 and 1, as binary_crossentropy and "
           "categorical_crossentropy have";
  }
  const std::string average = AverageOf(metric.f1(), labels, units);
  if (average == "binary" && PicksOneClass(labels) && units != 2) {
    return R"(two classes for the average "binary"; use "macro", "weighted" or "micro")";
  }
  return units.varies() && average != "binary" && average != "micro" ? kFixedUnits : "";
}

// Returns a feature's scales or offsets, in a shape that broadcasts against `tensor`.
GraphValue AlongFeature(const google::protobuf::RepeatedField<double>& numbers,
                        const Shape& feature, const GraphValue& tensor, GraphBuilder& graph) {
  GraphValue result =
      graph.Call("gradmesh.constant", {{"values", std::vector(numbers.begin(), numbers.end())}},
                 {numbers.size()});
  if (numbers.size() > 1 && feature.back().varies()) {
    // Items beyond the length of training have the number of its last position.
    const GraphValue steps = graph.Size(tensor, 1);
    const Dim padded(feature.back().size + numbers.size(),
                     absl::StrCat(feature.back().symbol, "+", numbers.size()));
    result = graph.Op("aten.constant_pad_nd.default",
                      {result, std::vector<Arg>{0, steps}, *numbers.rbegin()}, {padded});
    result = graph.Op("aten.narrow.default", {result, 0, 0, steps}, {feature.back()});
  }
  return tensor.rank() > std::ssize(feature) ? graph.Unsqueeze(result, -1) : result;
}

// Undoes the normalization of a label feature on a prediction or a label.
GraphValue Unscaled(const v1::LossSpec& spec, const std::string& feature, const GraphValue& tensor,
                    GraphBuilder& graph) {
  const v1::FeatureSummary& summary = graph.SummaryOf(feature);
  const Shape shape = graph.FeatureShape(feature);
  GraphValue result = tensor;
  if (!summary.scale().empty()) {
    const GraphValue scale = AlongFeature(summary.scale(), shape, tensor, graph);
    result = graph.Op("aten.mul.Tensor", {result, scale}, tensor.shape, tensor.type);
  }
  if (summary.offset().empty() || std::ranges::none_of(spec.metrics(), ReadsLevels)) return result;
  // In float32, a large offset would round away the differences that the other metrics measure.
  const GraphValue offset = AlongFeature(summary.offset(), shape, tensor, graph);
  return graph.Op("aten.add.Tensor", {graph.Cast(result, v1::FLOAT64), offset}, tensor.shape,
                  v1::FLOAT64);
}

}  // namespace

absl::Status CheckMetricsFit(const v1::LossSpec& spec, std::string_view loss, LabelKind labels,
                             const Dim& units) {
  for (const v1::Metric& metric : spec.metrics()) {
    if (const std::string_view need = UnmetNeed(metric, labels, units); !need.empty()) {
      return BadInput("the metric ", KindName(metric), " does not fit the loss ", loss,
                      "; it needs ", need);
    }
  }
  return absl::OkStatus();
}

absl::Status AddMetrics(const v1::LossSpec& spec, const Comparison& compared, GraphBuilder& graph,
                        v1::Objective& objective) {
  if (spec.metrics().empty()) return absl::OkStatus();
  const Dim& units = compared.prediction.shape.back();
  GM_RETURN_IF_ERROR(CheckMetricsFit(spec, compared.loss, compared.labels, units));
  *objective.mutable_metrics() = spec.metrics();
  for (v1::Metric& metric : *objective.mutable_metrics()) {
    if (!metric.has_f1()) continue;
    metric.mutable_f1()->set_average(AverageOf(metric.f1(), compared.labels, units));
  }
  const auto in_data_units = [&](const GraphValue& tensor) {
    const bool may_be_scaled = compared.labels == LabelKind::kNumbers && !compared.feature.empty();
    return may_be_scaled ? Unscaled(spec, compared.feature, tensor, graph).id : tensor.id;
  };
  objective.set_prediction(in_data_units(compared.prediction));
  objective.set_label(in_data_units(compared.label));
  objective.set_predicts_logits(compared.predicts_logits);
  objective.set_picks_one_class(PicksOneClass(compared.labels));
  return absl::OkStatus();
}

v1::Loss ImpliedLoss(const v1::LossSpec& spec, const GraphValue& prediction,
                     const GraphBuilder& graph) {
  const auto picks_a_class = [](const v1::Metric& metric) {
    return metric.has_perplexity() || metric.has_top_k_accuracy() ||
           metric.has_categorical_accuracy();
  };
  const bool has_label_per_unit = graph.FeatureShape(spec.label()) == prediction.shape;
  // Without logits, these accuracies need no cross-entropy, which would refuse a regression's
  // labels.
  const bool is_read_as_it_is = spec.has_from_logits() && !spec.from_logits();
  const auto suits_regression = [&](const v1::Metric& metric) {
    const bool is_accuracy =
        metric.has_binary_accuracy() || (metric.has_categorical_accuracy() && has_label_per_unit);
    return MeasuresNumbers(metric) || (is_accuracy && is_read_as_it_is);
  };
  v1::Loss loss;
  if (std::ranges::all_of(spec.metrics(), suits_regression)) {
    loss.mutable_mse();
  } else if (!has_label_per_unit && prediction.rank() > 1 && prediction.shape.back() != 1) {
    loss.mutable_sparse_categorical_crossentropy();
  } else if (prediction.activation == "softmax" ||
             std::ranges::any_of(spec.metrics(), picks_a_class)) {
    loss.mutable_categorical_crossentropy();
  } else {
    loss.mutable_binary_crossentropy();
  }
  return loss;
}

}  // namespace gradmesh
