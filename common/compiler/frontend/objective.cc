#include "common/compiler/frontend/objective.h"

#include <cmath>

#include "absl/strings/numbers.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/frontend/class_weights.h"
#include "common/compiler/frontend/data_checks.h"
#include "common/compiler/frontend/ignored_labels.h"
#include "common/compiler/frontend/logits.h"
#include "common/compiler/layers/padding.h"
#include "common/job/reflection.h"

namespace gradmesh {
namespace {

class ObjectiveBuilder {
 public:
  ObjectiveBuilder(const v1::LossSpec& spec, const v1::DataSpec& data, const GraphValue& output,
                   const std::optional<GraphValue>& mask, GraphBuilder& graph)
      : spec_(spec),
        data_(data),
        output_(output),
        given_mask_(mask),
        graph_(graph),
        takes_logits_(TakesLogits(spec, graph.program(), output.id)) {}

  absl::StatusOr<v1::Objective> Build() {
    objective_.set_weight(spec_.weight());
    *objective_.mutable_metrics() = spec_.metrics();
    if (output_.sparse ||
        (spec_.has_loss() && (output_.shape.empty() || output_.shape[0] != Dim::Rows()))) {
      return BadInput(DescribeOutput(), " must have the rows of the batch first");
    }
    if (spec_.has_ignore_class() && !spec_.loss().has_sparse_categorical_crossentropy()) {
      return BadInput("ignore_class is for sparse_categorical_crossentropy; give other losses a ",
                      "\"mask\"");
    }
    GM_ASSIGN_OR_RETURN(const GraphValue losses, Losses());
    objective_.set_losses(losses.id);
    GM_RETURN_IF_ERROR(CheckMetrics());
    GM_RETURN_IF_ERROR(Weigh(losses.shape));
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
    GM_RETURN_IF_ERROR(FindMask(output_.shape));
    return graph_.Cast(output_, v1::FLOAT32);
  }

  absl::StatusOr<GraphValue> Regression(std::string_view op, std::vector<NamedArg> arguments) {
    if (takes_logits_) return BadInput("from_logits is only for a cross-entropy");
    const GraphValue prediction = WithLastAxis(output_);
    GM_ASSIGN_OR_RETURN(const GraphValue label, Label(prediction.shape, v1::FLOAT32));
    GM_RETURN_IF_ERROR(CheckHoldsNumbers("label", spec_.label()));
    Compare(InUnitsOfFile(prediction), InUnitsOfFile(label));
    arguments.push_back({"prediction", prediction});
    arguments.push_back({"label", label});
    return graph_.Call(op, arguments, WithoutAxis(prediction.shape, -1));
  }

  // The ids of a vocabulary are not the numbers in the file, unless those are 0, 1 and so on. Two
  // names may stand for 0 and 1. A job that states `sort_classes` asks for positions.
  absl::Status CheckHoldsNumbers(std::string_view role, const std::string& name) const {
    const v1::FeatureSummary& summary = graph_.SummaryOf(name);
    bool are_numbers = summary.vocabulary_size() == summary.classes_size();
    for (int id = 0; id < summary.classes_size(); ++id) {
      double number = 0;
      are_numbers &= absl::SimpleAtod(summary.classes(id), &number) ? number == id
                                                                    : summary.classes_size() == 2;
    }
    if (are_numbers || data_.sort_classes()) return absl::OkStatus();
    return BadInput("the ", role, " ", Quoted(name), " must hold numbers, but its feature gives ",
                    "the ids of a vocabulary; make it a number feature");
  }

  // Undoes the scaling of a normalized label, so that metrics are in the units of the data. They
  // see only differences, and so need no offset.
  GraphValue InUnitsOfFile(const GraphValue& tensor) {
    const auto& scale = graph_.SummaryOf(spec_.label()).scale();
    if (scale.empty() || spec_.metrics().empty()) return tensor;
    GraphValue factors = graph_.Call(
        "gradmesh.constant", {{"values", std::vector(scale.begin(), scale.end())}}, {scale.size()});
    const Shape label = graph_.FeatureShape(spec_.label());
    if (scale.size() > 1 && label.back().varies()) {
      // Items beyond the length of training have the scale of its last position.
      const GraphValue steps = graph_.Size(tensor, 1);
      const Dim padded(label.back().size + scale.size(),
                       absl::StrCat(label.back().symbol, "+", scale.size()));
      factors = graph_.Op("aten.constant_pad_nd.default",
                          {factors, std::vector<Arg>{0, steps}, *scale.rbegin()}, {padded});
      factors = graph_.Op("aten.narrow.default", {factors, 0, 0, steps}, {label.back()});
    }
    if (tensor.rank() > std::ssize(label)) factors = graph_.Unsqueeze(factors, -1);
    return graph_.Op("aten.mul.Tensor", {tensor, factors}, tensor.shape);
  }

  absl::StatusOr<GraphValue> BinaryCrossentropy() {
    GM_ASSIGN_OR_RETURN(const std::optional<GraphValue> logits, Logits("sigmoid"));
    GraphValue prediction = WithLastAxis(output_);
    const GraphValue scores = logits ? WithLastAxis(*logits) : CheckedProbabilities(prediction);
    GM_ASSIGN_OR_RETURN(GraphValue label, Label(prediction.shape, v1::FLOAT32));
    // The label -1 becomes 0 even if this data has none, since that of a later evaluation may.
    label = graph_.Op("aten.clamp_min.default", {label, 0}, label.shape);
    if (takes_logits_) prediction = graph_.Op("aten.sigmoid.default", {scores}, scores.shape);
    Compare(prediction, label);
    if (logits && objective_.has_prediction()) objective_.set_logits(scores.id);
    if (HasClassWeights(spec_) && label.shape.back() == 1) {
      classes_ =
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
    class_count_ = output_.shape.back().size;
    return Logits("softmax");
  }

  GraphValue Probabilities() {
    return takes_logits_ ? graph_.Op("aten.softmax.int", {output_, -1}, output_.shape) : output_;
  }

  absl::StatusOr<GraphValue> CategoricalCrossentropy() {
    GM_ASSIGN_OR_RETURN(const std::optional<GraphValue> logits, ClassLogits());
    GM_ASSIGN_OR_RETURN(GraphValue label, Label(output_.shape, v1::FLOAT32));
    Compare(Probabilities(), label);
    const Shape shape = WithoutAxis(label.shape, -1);
    classes_ = graph_.Op("aten.argmax.default", {label, -1}, shape, v1::INT64);
    label =
        Smoothed(label, spec_.loss().categorical_crossentropy().label_smoothing(), class_count_);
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
    GM_ASSIGN_OR_RETURN(const GraphValue label, Label(WithoutAxis(output_.shape, -1), v1::INT64));
    Compare(Probabilities(), label);
    classes_ = label;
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

  // Labels may have or lack a trailing dimension of 1. Beyond that they never broadcast.
  absl::StatusOr<GraphValue> Label(const Shape& wanted, v1::DataType type) {
    GraphValue label = graph_.Feature(spec_.label());
    if (label.sparse) return BadInput("the label ", Quoted(spec_.label()), " must not be sparse");
    if (label.shape == Appended(wanted, 1)) {
      label = graph_.Op("aten.squeeze.dim", {label, -1}, wanted, label.type);
    } else if (Appended(label.shape, 1) == wanted) {
      label = graph_.Unsqueeze(label, -1);
    } else if (label.shape != wanted) {
      return BadInput("the label ", Quoted(spec_.label()), " has the shape ",
                      FormatShape(label.shape), ", but for ", DescribeOutput(), ", ",
                      KindName(spec_.loss()), " needs ", FormatShape(wanted));
    }
    const bool is_class = type == v1::INT64;
    GM_RETURN_IF_ERROR(FindMask(is_class ? wanted : WithoutAxis(wanted, -1)));
    label = graph_.Cast(label, type);
    if (const std::optional<int64_t> ignored = IgnoredLabel(spec_, data_, graph_.graph())) {
      AddToMask(graph_.Op("aten.ne.Scalar", {label, *ignored}, wanted, v1::BOOL));
      masks_data_ = true;
    }
    const v1::FeatureSummary& summary = graph_.SummaryOf(spec_.label());
    const bool some_are_masked = masks_data_ || (mask_ && summary.pad_value() != 0);
    GM_RETURN_IF_ERROR(CheckLabels(spec_, output_.shape, summary, some_are_masked));
    if (!some_are_masked) return label;
    const GraphValue counts = is_class ? *mask_ : graph_.Unsqueeze(*mask_, -1);
    label = graph_.Op("aten.where.ScalarOther", {counts, label, 0}, wanted, type);
    const std::optional<LabelRange> range =
        RangeOfLabels(spec_, output_.shape, summary, some_are_masked);
    if (!range) return label;
    return graph_.Call("gradmesh.check_range",
                       {{"x", label},
                        {"smallest", range->smallest},
                        {"largest", range->largest},
                        {"feature", spec_.label()},
                        {"rule", range->rule}},
                       wanted, type);
  }

  absl::Status CheckMetrics() {
    const v1::Loss& loss = spec_.loss();
    const bool sparse = loss.has_sparse_categorical_crossentropy();
    const bool categorical = sparse || loss.has_categorical_crossentropy();
    for (const v1::Metric& metric : spec_.metrics()) {
      std::string_view needs;
      if (metric.has_rmse() || metric.has_mae()) {
        if (sparse) needs = "labels that are numbers, not classes";
      } else if (metric.has_top_k_accuracy() || metric.has_perplexity()) {
        if (!categorical) needs = "a categorical cross-entropy";
      } else if (!categorical && !loss.has_binary_crossentropy()) {
        needs = "a cross-entropy";
      } else if (sparse && !metric.has_accuracy()) {
        needs = "labels of 0 and 1, as binary_crossentropy and categorical_crossentropy have";
      }
      if (!needs.empty()) {
        return BadInput("the metric ", KindName(metric), " does not fit the loss ", KindName(loss),
                        "; it needs ", needs);
      }
    }
    objective_.set_picks_one_class(categorical);
    return absl::OkStatus();
  }

  // Sample weights, class weights and the mask become one factor for each loss.
  absl::Status Weigh(const Shape& losses) {
    std::optional<GraphValue> factor;
    const auto include = [&](const GraphValue& tensor) {
      factor = factor ? graph_.Op("aten.mul.Tensor", {factor, tensor}, losses) : tensor;
    };
    if (spec_.has_sample_weight()) {
      GM_ASSIGN_OR_RETURN(const GraphValue weights, SampleWeights(losses));
      include(weights);
    }
    std::optional<GraphValue> mask = mask_;
    if (mask) {
      objective_.set_mask(mask->id);
      include(*(mask = graph_.Cast(*mask, v1::FLOAT32)));
    }
    const bool weighted_mean = spec_.reduction() == "mean_with_sample_weight";
    const std::optional<GraphValue>& counted = weighted_mean ? factor : mask;
    objective_.set_has_no_divisor(spec_.reduction() == "sum");
    if (factor) objective_.set_eval_sample_weight(factor->id);
    if (counted) objective_.set_eval_counted(counted->id);
    if (HasClassWeights(spec_)) {
      GM_ASSIGN_OR_RETURN(const GraphValue weights, ClassWeights());
      include(weights);
    }
    if (factor) objective_.set_sample_weight(factor->id);
    if (counted) objective_.set_counted(counted->id);
    return absl::OkStatus();
  }

  // Joins the masks of the layers, of the job and of the padding.
  absl::Status FindMask(const Shape& losses) {
    const std::optional<GraphValue> of_layers = graph_.MaskOf(output_);
    if (of_layers && of_layers->shape == losses) AddToMask(*of_layers);
    if (given_mask_) {
      GraphValue mask = *given_mask_;
      if (mask.sparse || (mask.shape != losses && mask.shape != Appended(losses, 1))) {
        return BadInput("the mask has the shape ", FormatShape(mask.shape),
                        ", but the losses have ", FormatShape(losses));
      }
      mask = graph_.Op("aten.ne.Scalar", {mask, 0}, mask.shape, v1::BOOL);
      if (mask.shape != losses) mask = graph_.Op("aten.squeeze.dim", {mask, -1}, losses, v1::BOOL);
      AddToMask(mask);
    }
    masks_data_ = mask_.has_value();
    // A module that reshapes its losses and masks them itself has left its padding out.
    if (given_mask_ && !padding::HasKnownLengths(graph_, losses)) return absl::OkStatus();
    if (!losses.empty()) padding::NeedEqualLengths(graph_, losses[0]);
    mask_ = padding::Mask(graph_, losses, mask_);
    return absl::OkStatus();
  }

  void AddToMask(const GraphValue& mask) {
    mask_ =
        mask_ ? graph_.Op("aten.logical_and.default", {mask_, mask}, mask.shape, v1::BOOL) : mask;
  }

  absl::StatusOr<GraphValue> ClassWeights() {
    if (!classes_) {
      return BadInput("class_weight needs a cross-entropy with one class for each loss");
    }
    GM_ASSIGN_OR_RETURN(const std::vector<double> weights,
                        WeightsOfClasses(spec_, data_.features().at(spec_.label()),
                                         graph_.SummaryOf(spec_.label()), class_count_));
    const GraphValue table =
        graph_.Call("gradmesh.constant", {{"values", weights}}, {class_count_});
    return graph_.Op("aten.index.Tensor", {table, std::vector{graph_.Cast(*classes_, v1::INT64)}},
                     classes_->shape);
  }

  absl::StatusOr<GraphValue> SampleWeights(const Shape& losses) {
    GM_RETURN_IF_ERROR(CheckHoldsNumbers("sample_weight", spec_.sample_weight()));
    GraphValue weights = graph_.Feature(spec_.sample_weight());
    const Shape given = weights.shape;
    if (weights.rank() > 1 && given.back() == 1) {
      weights = graph_.Op("aten.squeeze.dim", {weights, -1}, WithoutAxis(given, -1), weights.type);
    }
    if (weights.sparse || weights.rank() > std::ssize(losses) ||
        !std::equal(weights.shape.begin(), weights.shape.end(), losses.begin())) {
      return BadInput("the sample_weight ", Quoted(spec_.sample_weight()), " has the shape ",
                      FormatShape(given), ", but the losses have ", FormatShape(losses),
                      "; give one weight for each row, or for each loss");
    }
    weights = graph_.Cast(weights, v1::FLOAT32);
    while (weights.rank() < std::ssize(losses)) weights = graph_.Unsqueeze(weights, -1);
    return weights;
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

  void Compare(const GraphValue& prediction, const GraphValue& label) {
    if (spec_.metrics().empty()) return;
    objective_.set_prediction(prediction.id);
    objective_.set_label(label.id);
  }

  std::string DescribeOutput() const { return gradmesh::DescribeOutput(spec_, output_.shape); }

  const v1::LossSpec& spec_;
  const v1::DataSpec& data_;
  const GraphValue& output_;
  const std::optional<GraphValue>& given_mask_;
  GraphBuilder& graph_;
  const bool takes_logits_;
  v1::Objective objective_;

  // A BOOL in the shape of the losses, which is true for those that count.
  std::optional<GraphValue> mask_;
  // The mask leaves out more than padding, so labels in the data may be invalid.
  bool masks_data_ = false;
  // Holds the class of each loss, if the loss is a cross-entropy that has one.
  std::optional<GraphValue> classes_;
  int64_t class_count_ = 2;
};

}  // namespace

absl::StatusOr<v1::Objective> AddObjective(const v1::LossSpec& spec, const v1::DataSpec& data,
                                           const GraphValue& output,
                                           const std::optional<GraphValue>& mask,
                                           GraphBuilder& graph) {
  return ObjectiveBuilder(spec, data, output, mask, graph).Build();
}

}  // namespace gradmesh
