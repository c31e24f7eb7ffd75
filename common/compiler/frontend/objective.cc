#include "common/compiler/frontend/objective.h"

#include <algorithm>
#include <cmath>

#include "common/base/status.h"
#include "common/compiler/frontend/class_weights.h"
#include "common/compiler/frontend/data_checks.h"
#include "common/compiler/frontend/logits.h"
#include "common/compiler/frontend/loss_metrics.h"
#include "common/compiler/frontend/loss_targets.h"
#include "common/compiler/frontend/loss_weights.h"
#include "common/compiler/frontend/own_loss.h"
#include "common/compiler/layers/padding.h"
#include "common/job/reflection.h"

namespace gradmesh {
namespace {

// Builds the loss function itself, and calls on the loss_*.h files for its labels, weights and
// metrics.
class ObjectiveBuilder {
 public:
  ObjectiveBuilder(const v1::LossSpec& spec, const v1::DataSpec& data, const GraphValue& output,
                   const std::optional<GraphValue>& mask, GraphBuilder& graph)
      : spec_(spec),
        data_(data),
        output_(output),
        given_mask_(mask),
        graph_(graph),
        takes_logits_(TakesLogits(spec, graph.program(), output.id)),
        targets_(spec, data, output, mask, graph) {}

  absl::StatusOr<v1::Objective> Build() {
    objective_.set_weight(spec_.weight());
    if (output_.sparse ||
        (spec_.has_loss() && (output_.shape.empty() || output_.shape[0] != Dim::Rows()))) {
      return BadInput(DescribeOutput(), " must have the rows of the batch first");
    }
    if (spec_.has_ignore_class() && !spec_.has_prediction() &&
        !spec_.loss().has_sparse_categorical_crossentropy()) {
      return BadInput("ignore_class is for sparse_categorical_crossentropy; give other losses a ",
                      "\"mask\"");
    }
    GM_ASSIGN_OR_RETURN(const GraphValue losses, Losses());
    objective_.set_losses(losses.id);
    GM_RETURN_IF_ERROR(
        AddLossWeights(spec_, data_, losses.shape, targets_.mask(), classes_, graph_, objective_));
    return objective_;
  }

 private:
  absl::StatusOr<GraphValue> Losses() {
    switch (spec_.loss().kind_case()) {
      case v1::Loss::kMse:
        return Regression("gradmesh.mse", {});
      case v1::Loss::kMae:
        return Regression("gradmesh.mae", {});
      case v1::Loss::kHuber:
        return Regression("gradmesh.huber", {{"delta", spec_.loss().huber().delta()}});
      case v1::Loss::kCategoricalCrossentropy:
        return CategoricalCrossentropy();
      case v1::Loss::kBinaryCrossentropy:
        return BinaryCrossentropy();
      case v1::Loss::kSparseCategoricalCrossentropy:
        return SparseCrossentropy();
      case v1::Loss::KIND_NOT_SET:
        break;
    }
    GM_RETURN_IF_ERROR(targets_.AddMask(output_.shape));
    return graph_.Cast(output_, v1::FLOAT32);
  }

  absl::StatusOr<GraphValue> Regression(std::string_view op, std::vector<NamedArg> arguments) {
    if (takes_logits_) return BadInput("from_logits is only for a cross-entropy");
    const GraphValue prediction = WithLastAxis(output_);
    GM_ASSIGN_OR_RETURN(const GraphValue label, targets_.AddLabels(prediction.shape, v1::FLOAT32));
    GM_RETURN_IF_ERROR(
        CheckHoldsNumbers("label", spec_.label(), data_, graph_.SummaryOf(spec_.label())));
    GM_RETURN_IF_ERROR(Measure(LabelKind::kNumbers, prediction, label));
    arguments.push_back({"prediction", prediction});
    arguments.push_back({"label", label});
    return graph_.Call(op, arguments, WithoutAxis(prediction.shape, -1));
  }

  absl::StatusOr<GraphValue> BinaryCrossentropy() {
    GM_ASSIGN_OR_RETURN(const std::optional<GraphValue> logits, Logits("sigmoid"));
    const GraphValue prediction = WithLastAxis(output_);
    const GraphValue scores = logits ? WithLastAxis(*logits) : CheckedProbabilities(prediction);
    GM_ASSIGN_OR_RETURN(GraphValue label, targets_.AddLabels(prediction.shape, v1::FLOAT32));
    // The label -1 becomes 0 even if this data has none, since that of a later evaluation may.
    label = graph_.Op("aten.clamp_min.default", {label, 0}, label.shape);
    GM_RETURN_IF_ERROR(Measure(LabelKind::kBinary, prediction, label));
    if (logits && objective_.has_prediction()) objective_.set_logits(scores.id);
    if (HasClassWeights(spec_) && label.shape.back() == 1) {
      classes_.ids =
          graph_.Op("aten.squeeze.dim", {graph_.Op("aten.round.default", {label}, label.shape), -1},
                    WithoutAxis(label.shape, -1));
    }
    label = Smoothed(label, spec_.loss().binary_crossentropy().label_smoothing(), 2);
    return graph_.Call("gradmesh.binary_crossentropy",
                       {{"x", scores}, {"label", label}, {"from_logits", logits.has_value()}},
                       WithoutAxis(scores.shape, -1));
  }

  absl::StatusOr<std::optional<GraphValue>> ClassLogits() {
    if (output_.rank() < 2 || output_.shape.back().varies() || output_.shape.back().size < 2) {
      return BadInput(DescribeOutput(), " must end in a dimension of two or more classes; for a ",
                      "single score, use binary_crossentropy");
    }
    classes_.count = output_.shape.back().size;
    return Logits("softmax");
  }

  absl::StatusOr<GraphValue> CategoricalCrossentropy() {
    GM_ASSIGN_OR_RETURN(const std::optional<GraphValue> logits, ClassLogits());
    GM_ASSIGN_OR_RETURN(GraphValue label, targets_.AddLabels(output_.shape, v1::FLOAT32));
    GM_RETURN_IF_ERROR(Measure(LabelKind::kClassProbabilities, output_, label));
    const Shape shape = WithoutAxis(label.shape, -1);
    classes_.ids = graph_.Op("aten.argmax.default", {label, -1}, shape, v1::INT64);
    label =
        Smoothed(label, spec_.loss().categorical_crossentropy().label_smoothing(), classes_.count);
    return graph_.Call("gradmesh.categorical_crossentropy",
                       {{"x", logits ? *logits : CheckedProbabilities(output_)},
                        {"label", label},
                        {"from_logits", logits.has_value()}},
                       shape);
  }

  GraphValue Smoothed(const GraphValue& label, double smoothing, int64_t classes) {
    if (smoothing == 0) return label;
    const GraphValue kept = graph_.Op("aten.mul.Scalar", {label, 1 - smoothing}, label.shape);
    return graph_.Op("aten.add.Scalar", {kept, smoothing / classes}, label.shape);
  }

  absl::StatusOr<GraphValue> SparseCrossentropy() {
    GM_ASSIGN_OR_RETURN(const std::optional<GraphValue> logits, ClassLogits());
    GM_ASSIGN_OR_RETURN(const GraphValue label,
                        targets_.AddLabels(WithoutAxis(output_.shape, -1), v1::INT64));
    GM_RETURN_IF_ERROR(Measure(LabelKind::kClassIds, output_, label));
    classes_.ids = label;
    return graph_.Call("gradmesh.sparse_categorical_crossentropy",
                       {{"x", logits ? *logits : CheckedProbabilities(output_)},
                        {"label", label},
                        {"from_logits", logits.has_value()}},
                       label.shape);
  }

  // Where there are logits, a cross-entropy is computed from them, which stays exact when the
  // probabilities round to 0 or 1.
  absl::StatusOr<std::optional<GraphValue>> Logits(std::string_view activation) {
    if (takes_logits_ && !output_.activation.empty()) {
      return BadInput("from_logits is true, but ", DescribeOutput(), " has already been through a ",
                      output_.activation, "; remove one of the two");
    }
    if (takes_logits_) return output_;
    if (!spec_.has_from_logits() && output_.activation == "softmax" && output_.shape.back() == 1) {
      return BadInput(DescribeOutput(), " is a softmax over a single unit, which is always 1; use ",
                      "sigmoid");
    }
    if (output_.activation == activation) return graph_.At(output_.logits);
    if (HoldsScores(graph_.program(), output_.id)) {
      graph_.Warn(absl::StrCat("from_logits is false, so ", DescribeOutput(),
                               " is read as probabilities, though it does not come from a ",
                               activation, " activation"));
    }
    return std::nullopt;
  }

  // Adds a range check to an output that was only inferred to hold probabilities, so that logits
  // are not clipped in silence. The margin allows for sums in 16 bits.
  GraphValue CheckedProbabilities(const GraphValue& x) {
    if (spec_.has_from_logits() || !output_.activation.empty()) return x;
    constexpr double kMargin = 0.01;
    const bool is_renormalized = !spec_.loss().has_binary_crossentropy();
    const std::string rule = absl::StrCat(
        DescribeOutput(), " is read as probabilities; if it holds logits, set from_logits");
    return graph_.Call("gradmesh.check_range",
                       {{"x", x},
                        {"smallest", -kMargin},
                        {"largest", is_renormalized ? double{INFINITY} : 1 + kMargin},
                        {"feature", ""},
                        {"rule", rule}},
                       x.shape, x.type);
  }

  // A loss averages over the last axis, so a new one is added if that is the batch axis. The same
  // goes for a padded axis, where each position then has a loss of its own, unless the job's
  // reduction or mask expects one for each row.
  GraphValue WithLastAxis(const GraphValue& tensor) {
    GraphValue x = graph_.Cast(tensor, v1::FLOAT32);
    const bool is_by_rows =
        spec_.reduction() == "sum" || (given_mask_ && given_mask_->shape != x.shape);
    if (x.rank() == 1 || (padding::IsPadded(graph_, x.shape.back()) && !is_by_rows)) {
      return graph_.Unsqueeze(x, -1);
    }
    padding::NeedEqualLengths(graph_, x.shape.back());
    return x;
  }

  absl::Status Measure(LabelKind labels, const GraphValue& prediction, const GraphValue& label) {
    return AddMetrics(
        spec_, {KindName(spec_.loss()), labels, prediction, label, takes_logits_, spec_.label()},
        graph_, objective_);
  }

  std::string DescribeOutput() const { return gradmesh::DescribeOutput(spec_, output_.shape); }

  const v1::LossSpec& spec_;
  const v1::DataSpec& data_;
  const GraphValue& output_;
  const std::optional<GraphValue>& given_mask_;
  GraphBuilder& graph_;
  const bool takes_logits_;
  v1::Objective objective_;
  LossTargets targets_;
  LossClasses classes_;
};

// Gives `objective` the metrics that an ordinary loss on the `prediction` and `label` of `spec`
// would have. Nothing reads that loss itself, so it never runs.
absl::Status AddMetricsOfPrediction(const v1::LossSpec& spec, const v1::DataSpec& data,
                                    const std::optional<GraphValue>& mask, GraphBuilder& graph,
                                    v1::Objective& objective) {
  GM_ASSIGN_OR_RETURN(GraphValue prediction, NamedPrediction(spec, graph));
  const Shape label = graph.FeatureShape(spec.label());
  if (prediction.rank() > 2 && label != WithoutAxis(prediction.shape, -1) &&
      label == WithoutAxis(prediction.shape, 1)) {
    prediction = graph.Op("aten.movedim.int", {prediction, 1, -1},
                          Appended(label, prediction.shape[1]), prediction.type);
  }
  v1::LossSpec implied = spec;
  implied.set_output(spec.prediction());
  implied.clear_prediction();
  implied.clear_sample_weight();
  implied.clear_reduction();
  *implied.mutable_loss() = ImpliedLoss(spec, prediction, graph);
  // A mask that the module gives for its losses applies only if it has the positions of the label.
  const bool takes_mask = mask && (spec.has_mask() || mask->shape == label ||
                                   mask->shape == WithoutAxis(prediction.shape, -1));
  const std::optional<GraphValue> own_mask = takes_mask ? mask : std::nullopt;
  GM_ASSIGN_OR_RETURN(const v1::Objective measured,
                      ObjectiveBuilder(implied, data, prediction, own_mask, graph).Build());
  if (spec.has_sample_weight() && std::ranges::any_of(spec.metrics(), &v1::Metric::weighted) &&
      graph.At(measured.losses()).shape != graph.At(objective.losses()).shape) {
    return BadInput("a weighted metric needs one loss in ", Quoted(spec.output()),
                    " for each prediction in ", Quoted(spec.prediction()));
  }
  *objective.mutable_metrics() = measured.metrics();
  objective.set_prediction(measured.prediction());
  objective.set_label(measured.label());
  objective.set_predicts_logits(measured.predicts_logits());
  objective.set_picks_one_class(measured.picks_one_class());
  if (measured.has_logits()) objective.set_logits(measured.logits());
  objective.clear_mask();
  if (measured.has_mask()) objective.set_mask(measured.mask());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Objective> AddObjective(const v1::LossSpec& spec, const v1::DataSpec& data,
                                           const GraphValue& output,
                                           const std::optional<GraphValue>& mask,
                                           GraphBuilder& graph) {
  GM_ASSIGN_OR_RETURN(v1::Objective objective,
                      ObjectiveBuilder(spec, data, output, mask, graph).Build());
  if (spec.has_loss() || spec.metrics().empty()) return objective;
  GM_ASSIGN_OR_RETURN(const bool is_found, AddMetricsOfOwnLoss(spec, output, graph, objective));
  if (is_found && spec.has_ignore_class()) {
    return BadInput("ignore_class would have no effect, since the metrics follow the module's own ",
                    "loss function and its ignore_index");
  }
  if (!is_found) GM_RETURN_IF_ERROR(AddMetricsOfPrediction(spec, data, mask, graph, objective));
  return objective;
}

}  // namespace gradmesh
