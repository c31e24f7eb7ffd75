#include "common/compiler/frontend/own_loss.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/frontend/loss_metrics.h"
#include "common/compiler/frontend/own_loss_mask.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

constexpr std::string_view kNameBoth =
    R"(give the "label" feature and the "prediction" output that the metrics compare)";

// One call of a cross-entropy or a regression loss in a module.
struct LossCall {
  const v1::Node* node;
  LabelKind labels;
  GraphValue scores;
  GraphValue target;
  bool takes_logits;
};

std::string NameOfLoss(const v1::Node& node) {
  if (ops::DefinitionOf(node).rows() == v1::RowRule::CLASS_LOSS) return "cross_entropy";
  const std::string& name = ops::DefinitionOf(node).name();
  return name.substr(name.find('.') + 1);
}

// Returns the axis of a prediction that holds its classes or units, or nothing if each element
// stands alone. PyTorch has classes and channels in the second axis.
std::optional<int> UnitAxis(const LossCall& call) {
  const Shape& shape = call.scores.shape;
  const int last = call.scores.rank() - 1;
  if (ops::DefinitionOf(*call.node).rows() == v1::RowRule::CLASS_LOSS) {
    return ops::IsAten(call.node->op()) ? 1 : last;
  }
  // A regression keeps its last axis, since a feature's scales are by that axis.
  const bool has_channels = last > 2 || (last == 2 && shape[1] == 1);
  const int axis = has_channels && call.labels == LabelKind::kBinary ? 1 : last;
  return last == 0 || shape[axis].varies() ? std::nullopt : std::optional(axis);
}

class OwnLossFinder {
 public:
  OwnLossFinder(const v1::LossSpec& spec, const GraphValue& output, GraphBuilder& graph)
      : spec_(spec), output_(output), graph_(graph), producers_(ProducersOf(graph.graph())) {
    const v1::Graph& whole = graph.graph();
    for (const int variable : VariableOfValues(graph.program())) {
      // A vector that is not trained is a buffer, such as the weights of the classes.
      const v1::Variable& found =
          variable < 0 ? v1::Variable::default_instance() : graph.program().variables(variable);
      is_learned_.push_back(found.trainable() ||
                            (found.shape_size() > 1 && found.contents().empty()));
    }
    const std::vector<bool> needed = NodesNeededFor(whole, {{output.id}, /*in_training=*/false});
    for (int n = 0; n < whole.nodes_size(); ++n) {
      if (!needed[n]) continue;
      const v1::Node& node = whole.nodes(n);
      nodes_.push_back(&node);
      const bool learned = std::ranges::any_of(
          InputsOf(node), [&](int input) -> bool { return is_learned_[input]; });
      for (const int result : node.results()) {
        is_learned_[result] = learned && whole.values(result).form() != v1::Value::SCALAR;
      }
    }
  }

  absl::StatusOr<bool> AddTo(v1::Objective& objective) {
    const bool names_both = spec_.has_label() && spec_.has_prediction();
    GM_ASSIGN_OR_RETURN(const std::vector<LossCall> calls, MatchingCalls());
    if (names_both && calls.empty()) return false;
    if (!names_both && calls.size() != 1) return Ambiguity(calls);
    const absl::StatusOr<CountedLosses> counted =
        FindCountedLosses(calls[0].node->results(0), output_.id, nodes_, is_learned_, graph_);
    if (!counted.ok() && names_both) return false;
    if (!counted.ok()) return BadInput(counted.status().message(), "; ", kNameBoth);
    GM_RETURN_IF_ERROR(AddMetricsOf(calls[0], *counted, objective));
    return true;
  }

 private:
  std::optional<LossCall> AsLossCall(const v1::Node& node) const {
    const std::vector<int> inputs = InputsOf(node);
    if (inputs.size() < 2) return std::nullopt;
    LossCall call = {&node, LabelKind::kNumbers, graph_.At(inputs[0]), graph_.At(inputs[1]), false};
    if (ops::DefinitionOf(node).rows() == v1::RowRule::CLASS_LOSS) {
      call.labels =
          IsFloat(call.target.type) ? LabelKind::kClassProbabilities : LabelKind::kClassIds;
      // The log-probabilities of nll_loss are logits of the same distribution.
      call.takes_logits = ops::IsAten(node.op()) || ops::ArgumentOf(node, "from_logits").flag();
      return call.scores.rank() < 2 ? std::nullopt : std::optional(call);
    }
    if (ops::Is(node, {"aten.binary_cross_entropy", "aten.binary_cross_entropy_with_logits"})) {
      call.labels = LabelKind::kBinary;
      call.takes_logits = !ops::Is(node, {"aten.binary_cross_entropy"});
    } else if (!ops::Is(node, {"aten.huber_loss", "aten.l1_loss", "aten.mse_loss",
                               "aten.smooth_l1_loss"})) {
      return std::nullopt;
    } else if (is_learned_[call.target.id] && !is_learned_[call.scores.id]) {
      std::swap(call.scores, call.target);
    }
    if (call.scores.shape.empty() || call.scores.shape != call.target.shape) return std::nullopt;
    return call;
  }

  // Returns the calls that agree with all that the job says.
  absl::StatusOr<std::vector<LossCall>> MatchingCalls() const {
    std::vector<LossCall> calls;
    for (const v1::Node* node : nodes_) {
      if (std::optional<LossCall> call = AsLossCall(*node)) calls.push_back(*std::move(call));
    }
    if (spec_.has_label()) {
      std::erase_if(calls, [&](const LossCall& call) {
        return is_learned_[call.target.id] || !FeaturesIn(call.target).contains(spec_.label());
      });
    }
    if (spec_.has_prediction()) {
      GM_ASSIGN_OR_RETURN(const GraphValue prediction, NamedPrediction(spec_, graph_));
      std::erase_if(calls, [&](const LossCall& call) { return !Takes(call, prediction.id); });
    }
    const auto prefer = [&](auto is_better) {
      if (std::ranges::any_of(calls, is_better)) std::erase_if(calls, std::not_fn(is_better));
    };
    // A distillation or a commitment loss compares two results of the model, and has no labels.
    prefer([&](const LossCall& call) { return !is_learned_[call.target.id]; });
    prefer([&](const LossCall& call) {
      const std::optional<int> axis = UnitAxis(call);
      return CheckMetricsFit(spec_, "", call.labels, axis ? call.scores.shape[*axis] : 1).ok();
    });
    return calls;
  }

  // Returns whether the call's scores are a prediction, though perhaps sliced or rearranged.
  bool Takes(const LossCall& call, int prediction) const {
    int value = call.scores.id;
    while (value != prediction && producers_[value] != nullptr) {
      const v1::Node& node = *producers_[value];
      const bool passes_on = KeepsElements(node) || ops::Has(node, v1::Trait::REARRANGES) ||
                             ops::Is(node, {"aten.log_softmax", "aten.sigmoid"});
      if (!passes_on || InputsOf(node).empty()) break;
      value = InputsOf(node)[0];
    }
    return value == prediction;
  }

  // Returns the features whose contents, and not only sizes, a value depends on.
  std::set<std::string> FeaturesIn(const GraphValue& value) const {
    std::set<std::string> features;
    std::set<int> seen;
    for (std::vector<int> open = {value.id}; !open.empty();) {
      const int next = open.back();
      open.pop_back();
      const v1::Value& described = graph_.graph().values(next);
      if (!seen.insert(next).second || described.form() == v1::Value::SCALAR) continue;
      if (described.has_feature()) features.insert(described.feature());
      if (producers_[next] == nullptr) continue;
      std::ranges::copy(InputsOf(*producers_[next]), std::back_inserter(open));
    }
    return features;
  }

  absl::Status Ambiguity(const std::vector<LossCall>& calls) const {
    const std::string output = "the output " + Quoted(spec_.output());
    if (calls.empty()) {
      return BadInput(output, " does not come from a cross-entropy or a regression loss of PyTorch",
                      spec_.has_label() ? " with the label " + Quoted(spec_.label()) : "",
                      spec_.has_prediction() ? " of " + Quoted(spec_.prediction()) : "", "; ",
                      kNameBoth, R"(, or a "loss" if the output is not itself one)");
    }
    const auto describe = [&](std::string* text, const LossCall& call) {
      std::vector<std::string> features;
      for (const std::string& name : FeaturesIn(call.target)) features.push_back(Quoted(name));
      absl::StrAppend(text, NameOfLoss(*call.node), features.empty() ? "" : " with ",
                      absl::StrJoin(features, " and "));
    };
    constexpr size_t kMostListed = 4;
    const auto end = calls.begin() + std::min(calls.size(), kMostListed);
    return BadInput(output, " comes from ", calls.size(), " loss functions (",
                    absl::StrJoin(calls.begin(), end, ", ", describe),
                    end == calls.end() ? "" : ", ...", "); ", kNameBoth);
  }

  // Returns the mask of the labels that the call does not ignore.
  PositionMask NotIgnored(const LossCall& call) {
    if (call.labels != LabelKind::kClassIds) return std::nullopt;
    if (ops::IsAten(call.node->op())) {
      // The position is that of `ignore_index` in the schemas of cross_entropy_loss and nll_loss.
      constexpr int kIgnoreIndex = 4;
      Arg ignored = -100;
      if (call.node->arguments_size() > kIgnoreIndex) {
        ignored.proto = call.node->arguments(kIgnoreIndex);
      }
      return graph_.Op("aten.ne.Scalar", {call.target, ignored}, call.target.shape, v1::BOOL);
    }
    // Our cross-entropy has no ignore_index, so the exporter multiplies its labels by their mask.
    const v1::Node* product = producers_[call.target.id];
    if (product == nullptr || !ops::Is(*product, {"aten.mul"})) return std::nullopt;
    GraphValue factor = graph_.At(InputsOf(*product).back());
    if (factor.type != v1::BOOL || factor.shape != call.target.shape) return std::nullopt;
    return factor;
  }

  // Returns the objective's mask, which is for the elements of the output, for those of the call.
  absl::StatusOr<PositionMask> MaskOfOutput(const LossCall& call, const CountedLosses& counted,
                                            const v1::Objective& objective) {
    if (!objective.has_mask()) return PositionMask();
    GraphValue mask = graph_.At(objective.mask());
    if (counted.are_output) return PositionMask(mask);
    // A mean that is added to masked losses is not itself masked.
    if (counted.are_fully_reduced) return PositionMask();
    const GraphValue losses = graph_.At(call.node->results(0));
    if (mask.rank() >= losses.rank() ||
        !std::equal(mask.shape.begin(), mask.shape.end(), losses.shape.begin())) {
      return Unaligned("mask", call);
    }
    while (mask.rank() < losses.rank()) mask = graph_.Unsqueeze(mask, -1);
    return PositionMask(BroadcastMask(mask, losses, graph_));
  }

  absl::Status Unaligned(std::string_view key, const LossCall& call) const {
    return BadInput("the ", key, " of the output ", Quoted(spec_.output()),
                    " cannot apply to the metrics, since that output does not have one element ",
                    "for each of its ", NameOfLoss(*call.node));
  }

  absl::Status AddMetricsOf(LossCall call, const CountedLosses& counted, v1::Objective& objective) {
    GM_ASSIGN_OR_RETURN(PositionMask mask, MaskOfOutput(call, counted, objective));
    mask = BothMasks(BothMasks(NotIgnored(call), counted.mask, graph_), mask, graph_);
    Comparison compared = {.loss = NameOfLoss(*call.node),
                           .labels = call.labels,
                           .predicts_logits = call.takes_logits};
    const bool is_elementwise =
        call.labels == LabelKind::kNumbers || call.labels == LabelKind::kBinary;
    if (const std::optional<GraphValue> feature = CopiedFeature(call.target);
        feature && is_elementwise) {
      // The feature's shape tells the units apart, even if the module has flattened them.
      compared.feature = feature->feature;
      call.scores = ReshapedLike(call.scores, *feature, graph_);
      call.target = ReshapedLike(call.target, *feature, graph_);
    }
    const std::optional<int> axis = UnitAxis(call);
    const bool reorders = is_elementwise && axis && *axis != call.scores.rank() - 1;
    const bool is_weighted =
        spec_.has_sample_weight() && std::ranges::any_of(spec_.metrics(), &v1::Metric::weighted);
    if (is_weighted && (!counted.are_output || reorders)) return Unaligned("sample_weight", call);
    const auto with_units_last = [&](const GraphValue& x) {
      if (!axis) return graph_.Unsqueeze(x, -1);
      if (*axis == x.rank() - 1) return x;
      return graph_.Op("aten.movedim.int", {x, *axis, -1},
                       Appended(WithoutAxis(x.shape, *axis), x.shape[*axis]), x.type);
    };
    if (mask && reorders) mask = with_units_last(ReshapedLike(*mask, call.target, graph_));
    compared.prediction = with_units_last(graph_.Cast(call.scores, v1::FLOAT32));
    compared.label = call.labels == LabelKind::kClassIds
                         ? call.target
                         : with_units_last(graph_.Cast(call.target, v1::FLOAT32));
    objective.clear_mask();
    if (mask) objective.set_mask(mask->id);
    return AddMetrics(spec_, compared, graph_, objective);
  }

  // Returns the feature that has the elements of a value, in the same order.
  std::optional<GraphValue> CopiedFeature(GraphValue value) const {
    while (producers_[value.id] != nullptr && KeepsElements(*producers_[value.id]) &&
           !InputsOf(*producers_[value.id]).empty()) {
      value = graph_.At(InputsOf(*producers_[value.id])[0]);
    }
    return value.feature.empty() || value.sparse ? std::nullopt : std::optional(value);
  }

  const v1::LossSpec& spec_;
  const GraphValue& output_;
  GraphBuilder& graph_;
  // These three describe the graph as it was before the metrics added to it.
  const std::vector<const v1::Node*> producers_;
  std::vector<const v1::Node*> nodes_;
  std::vector<bool> is_learned_;
};

}  // namespace

absl::StatusOr<bool> AddMetricsOfOwnLoss(const v1::LossSpec& spec, const GraphValue& output,
                                         GraphBuilder& graph, v1::Objective& objective) {
  return OwnLossFinder(spec, output, graph).AddTo(objective);
}

absl::StatusOr<GraphValue> NamedPrediction(const v1::LossSpec& spec, const GraphBuilder& graph) {
  const auto& outputs = graph.graph().outputs();
  if (!outputs.contains(spec.prediction())) {
    std::vector<std::string> names;
    for (const auto& [name, value] : outputs) names.push_back(name);
    std::ranges::sort(names);
    return BadInput("the model has no output named ", Quoted(spec.prediction()),
                    " for the prediction; ", Suggest(spec.prediction(), names));
  }
  const std::vector<const v1::Node*> producers = ProducersOf(graph.graph());
  int value = outputs.at(spec.prediction());
  if (producers[value] != nullptr && ops::Has(*producers[value], v1::Trait::SELECTS_BY_MODE)) {
    value = ops::ArgumentOf(*producers[value], "evaluation").value();
  }
  GraphValue prediction = graph.At(value);
  const v1::Node* producer = producers[value];
  while (producer != nullptr && ops::Has(*producer, v1::Trait::COPIES) &&
         InputsOf(*producer).size() == 1) {
    producer = producers[InputsOf(*producer)[0]];
  }
  if (producer != nullptr && ops::Is(*producer, {"aten.softmax", "aten._softmax"}) &&
      (ops::ArgumentOf(*producer, "dim").integer() + 1) % std::max(prediction.rank(), 1) == 0) {
    prediction.activation = "softmax";
    prediction.logits = InputsOf(*producer)[0];
  }
  return prediction;
}

}  // namespace gradmesh
