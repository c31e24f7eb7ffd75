#include "common/program/objective.h"

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/reflection.h"
#include "common/program/data_checks.h"
#include "common/program/operators.h"

namespace gradmesh {
namespace {

class ObjectiveBuilder {
 public:
  ObjectiveBuilder(const v1::LossSpec& spec, const Term& output, const std::optional<Term>& mask,
                   GraphBuilder& graph)
      : spec_(spec), output_(output), given_mask_(mask), graph_(graph) {}

  absl::StatusOr<v1::Objective> Build() {
    objective_.set_weight(spec_.weight());
    *objective_.mutable_metrics() = spec_.metrics();
    if (output_.sparse ||
        (spec_.has_loss() && (output_.shape.empty() || output_.shape[0] != Dim::Rows()))) {
      return BadInput(DescribeOutput(), " must have the rows of the batch first");
    }
    GM_ASSIGN_OR_RETURN(const Term losses, Losses());
    objective_.set_losses(losses.id);
    GM_RETURN_IF_ERROR(CheckMetrics());
    GM_RETURN_IF_ERROR(Weigh(losses.shape));
    return objective_;
  }

 private:
  absl::StatusOr<Term> Losses() {
    switch (spec_.loss().kind_case()) {
      case v1::Loss::kMse:
        return Regression(ops::kMse, {});
      case v1::Loss::kMae:
        return Regression(ops::kMae, {});
      case v1::Loss::kHuber:
        return Regression(ops::kHuber, {spec_.loss().huber().delta()});
      case v1::Loss::kCategoricalCrossentropy:
        return CategoricalCrossentropy();
      case v1::Loss::kBinaryCrossentropy:
        return BinaryCrossentropy();
      case v1::Loss::kSparseCategoricalCrossentropy:
        return SparseCrossentropy();
      case v1::Loss::KIND_NOT_SET:
        break;
    }
    return graph_.Cast(output_, v1::FLOAT32);
  }

  absl::StatusOr<Term> Regression(std::string_view op, std::vector<Arg> arguments) {
    if (spec_.from_logits()) return BadInput("from_logits is only for a cross-entropy");
    const Term prediction = WithLastAxis(output_);
    GM_ASSIGN_OR_RETURN(const Term label, Label(prediction.shape, v1::FLOAT32));
    Compare(InUnitsOfFile(prediction), InUnitsOfFile(label));
    arguments.insert(arguments.begin(), {prediction, label});
    return graph_.Op(op, arguments, WithoutAxis(prediction.shape, -1));
  }

  // For metrics, which see only differences, and so need no offset.
  Term InUnitsOfFile(const Term& term) {
    const auto& scale = graph_.SummaryOf(spec_.label()).scale();
    if (scale.empty() || spec_.metrics().empty()) return term;
    const Term factors =
        graph_.Op(ops::kConstant, {std::vector(scale.begin(), scale.end())}, {scale.size()});
    return graph_.Op("aten.mul.Tensor", {term, factors}, term.shape);
  }

  absl::StatusOr<Term> BinaryCrossentropy() {
    GM_ASSIGN_OR_RETURN(const std::optional<Term> logits, Logits("sigmoid"));
    Term prediction = WithLastAxis(output_);
    const Term scores = logits ? WithLastAxis(*logits) : prediction;
    GM_ASSIGN_OR_RETURN(Term label, Label(prediction.shape, v1::FLOAT32));
    // Also if these labels have no -1, since those of a later evaluation may.
    label = graph_.Op("aten.clamp_min.default", {label, 0}, label.shape);
    if (spec_.from_logits()) prediction = graph_.Op("aten.sigmoid.default", {scores}, scores.shape);
    Compare(prediction, label);
    if (!spec_.class_weight().empty() && label.shape.back() == 1) {
      classes_ =
          graph_.Op("aten.squeeze.dim", {graph_.Op("aten.round.default", {label}, label.shape), -1},
                    WithoutAxis(label.shape, -1));
    }
    label = Smoothed(label, spec_.loss().binary_crossentropy().label_smoothing(), 2);
    return graph_.Op(ops::kBinaryCrossentropy, {scores, label, logits.has_value()},
                     WithoutAxis(scores.shape, -1));
  }

  absl::StatusOr<std::optional<Term>> ClassLogits() {
    if (output_.rank() < 2 || output_.shape.back().varies() || output_.shape.back().size < 2) {
      return BadInput(DescribeOutput(), " must end in a dimension of two or more classes; for a ",
                      "single score, use binary_crossentropy");
    }
    class_count_ = output_.shape.back().size;
    return Logits("softmax");
  }

  Term Probabilities() {
    return spec_.from_logits() ? graph_.Op("aten.softmax.int", {output_, -1}, output_.shape)
                               : output_;
  }

  absl::StatusOr<Term> CategoricalCrossentropy() {
    GM_ASSIGN_OR_RETURN(const std::optional<Term> logits, ClassLogits());
    GM_ASSIGN_OR_RETURN(Term label, Label(output_.shape, v1::FLOAT32));
    Compare(Probabilities(), label);
    const Shape shape = WithoutAxis(label.shape, -1);
    classes_ = graph_.Op("aten.argmax.default", {label, -1}, shape, v1::INT64);
    label =
        Smoothed(label, spec_.loss().categorical_crossentropy().label_smoothing(), class_count_);
    return graph_.Op(ops::kCrossentropy, {logits.value_or(output_), label, logits.has_value()},
                     shape);
  }

  Term Smoothed(const Term& label, double smoothing, int64_t classes) {
    if (smoothing == 0) return label;
    const Term kept = graph_.Op("aten.mul.Scalar", {label, 1 - smoothing}, label.shape);
    return graph_.Op("aten.add.Scalar", {kept, smoothing / classes}, label.shape);
  }

  absl::StatusOr<Term> SparseCrossentropy() {
    GM_ASSIGN_OR_RETURN(const std::optional<Term> logits, ClassLogits());
    GM_ASSIGN_OR_RETURN(const Term label, Label(WithoutAxis(output_.shape, -1), v1::INT64));
    Compare(Probabilities(), label);
    classes_ = label;
    return graph_.Op(ops::kSparseCrossentropy,
                     {logits.value_or(output_), label, logits.has_value()}, label.shape);
  }

  // Where there are logits, a cross-entropy is computed from them, which stays exact when the
  // probabilities round to 0 or 1.
  absl::StatusOr<std::optional<Term>> Logits(std::string_view squashing) {
    if (spec_.from_logits() && !output_.squashed_by.empty()) {
      return BadInput("from_logits is true, but ", DescribeOutput(), " has already been through a ",
                      output_.squashed_by, "; remove one of the two");
    }
    if (spec_.from_logits()) return output_;
    if (output_.squashed_by == squashing) return graph_.At(output_.logits);
    if (output_.squashed_by.empty()) {
      graph_.Warn(absl::StrCat(DescribeOutput(),
                               " is read as probabilities, but does not come from a ", squashing,
                               " activation; if it holds logits, set from_logits"));
    }
    return std::nullopt;
  }

  // Labels may have or lack a trailing dimension of 1. Beyond that they never broadcast.
  absl::StatusOr<Term> Label(const Shape& wanted, v1::DataType type) {
    Term label = graph_.Feature(spec_.label());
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
    GM_RETURN_IF_ERROR(CheckLabels(spec_, output_.shape, graph_.SummaryOf(spec_.label())));
    return graph_.Cast(label, type);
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
    std::optional<Term> factor;
    const auto include = [&](const Term& term) {
      factor = factor ? graph_.Op("aten.mul.Tensor", {factor, term}, losses) : term;
    };
    if (spec_.has_sample_weight()) {
      GM_ASSIGN_OR_RETURN(const Term weights, SampleWeights(losses));
      include(weights);
    }
    GM_ASSIGN_OR_RETURN(std::optional<Term> mask, Mask(losses));
    if (mask) {
      objective_.set_mask(mask->id);
      include(*(mask = graph_.Cast(*mask, v1::FLOAT32)));
    }
    const bool weighted_mean = spec_.reduction() == "mean_with_sample_weight";
    const std::optional<Term>& counted = weighted_mean ? factor : mask;
    objective_.set_has_no_divisor(spec_.reduction() == "sum");
    if (factor) objective_.set_eval_sample_weight(factor->id);
    if (counted) objective_.set_eval_counted(counted->id);
    if (!spec_.class_weight().empty()) {
      GM_ASSIGN_OR_RETURN(const Term weights, ClassWeights());
      include(weights);
    }
    if (factor) objective_.set_sample_weight(factor->id);
    if (counted) objective_.set_counted(counted->id);
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<Term>> Mask(const Shape& losses) {
    std::optional<Term> of_layers = graph_.MaskOf(output_);
    if (of_layers && of_layers->shape != losses) of_layers.reset();
    if (!given_mask_) return of_layers;
    Term mask = *given_mask_;
    if (mask.sparse || (mask.shape != losses && mask.shape != Appended(losses, 1))) {
      return BadInput("the mask has the shape ", FormatShape(mask.shape), ", but the losses have ",
                      FormatShape(losses));
    }
    mask = graph_.Op("aten.ne.Scalar", {mask, 0}, mask.shape, v1::BOOL);
    if (mask.shape != losses) mask = graph_.Op("aten.squeeze.dim", {mask, -1}, losses, v1::BOOL);
    return of_layers ? graph_.Op("aten.logical_and.default", {mask, of_layers}, losses, v1::BOOL)
                     : mask;
  }

  absl::StatusOr<Term> ClassWeights() {
    if (!classes_) {
      return BadInput("class_weight needs a cross-entropy with one class for each loss");
    }
    std::vector<double> weights(class_count_, 1);
    for (const auto& [number, weight] : spec_.class_weight()) {
      if (number < 0 || number >= class_count_) {
        return BadInput("class_weight names the class ", number, ", but classes are from 0 to ",
                        class_count_ - 1);
      }
      weights[number] = weight;
    }
    const Term table = graph_.Op(ops::kConstant, {weights}, {class_count_});
    return graph_.Op("aten.index.Tensor", {table, std::vector{graph_.Cast(*classes_, v1::INT64)}},
                     classes_->shape);
  }

  absl::StatusOr<Term> SampleWeights(const Shape& losses) {
    Term weights = graph_.Feature(spec_.sample_weight());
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

  // Losses average over the last axis, which must not be that of the rows.
  Term WithLastAxis(const Term& term) {
    const Term x = graph_.Cast(term, v1::FLOAT32);
    return x.rank() > 1 ? x : graph_.Unsqueeze(x, -1);
  }

  void Compare(const Term& prediction, const Term& label) {
    if (spec_.metrics().empty()) return;
    objective_.set_prediction(prediction.id);
    objective_.set_label(label.id);
  }

  std::string DescribeOutput() const {
    return absl::StrCat("the output ", Quoted(spec_.output()), " with shape ",
                        FormatShape(output_.shape));
  }

  const v1::LossSpec& spec_;
  const Term& output_;
  const std::optional<Term>& given_mask_;
  GraphBuilder& graph_;
  v1::Objective objective_;

  // The class of each loss, for a cross-entropy that has one.
  std::optional<Term> classes_;
  int64_t class_count_ = 2;
};

}  // namespace

absl::StatusOr<v1::Objective> AddObjective(const v1::LossSpec& spec, const Term& output,
                                           const std::optional<Term>& mask, GraphBuilder& graph) {
  return ObjectiveBuilder(spec, output, mask, graph).Build();
}

}  // namespace gradmesh
