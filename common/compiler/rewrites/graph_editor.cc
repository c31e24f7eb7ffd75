#include "common/compiler/rewrites/graph_editor.h"

#include <algorithm>
#include <utility>

#include "common/compiler/ops/registry.h"

namespace gradmesh {

Arg Reading(int value) { return GraphValue{.id = value}; }

bool IsReshape(const v1::Node& node) {
  return ops::DefinitionOf(node).sharding() == v1::ShardingRule::RESHAPE &&
         node.op() != "aten.view.dtype" && node.arguments_size() > 0 &&
         node.arguments(0).has_value();
}

std::optional<int> DimensionArgument(const v1::Argument& argument, int rank) {
  if (!argument.has_integer() || argument.integer() < -rank || argument.integer() >= rank) {
    return std::nullopt;
  }
  return (argument.integer() + rank) % rank;
}

GraphEditor::GraphEditor(v1::Program& program, RewriteTarget target)
    : graph_(*program.mutable_graph()),
      target_(target),
      readers_(graph_.values_size()),
      is_gated_(graph_.values_size()) {
  DropUnneededNodes();
  for (const int variable : VariableOfValues(program)) {
    is_from_data_.push_back(variable < 0 || !program.variables(variable).trainable());
  }
  for (const v1::Node& node : graph_.nodes()) Describe(node);
  for (const int wanted : Wanted().values) ++readers_[wanted];
  for (int id = 0; id < graph_.values_size(); ++id) {
    if (value(id).has_feature() && value(id).form() == v1::Value::TENSOR && readers_[id] > 0) {
      features_.push_back(id);
    }
  }
  producers_ = ProducersOf(graph_);
  source_.Swap(graph_.mutable_nodes());
}

GraphEditor::~GraphEditor() { DropUnneededNodes(); }

bool GraphEditor::IsOrdinary(const v1::Node& node) const {
  const auto is_special = [&](int id) {
    return is_gated_[id] || value(id).is_global() || value(id).has_group_rows() ||
           value(id).has_split_dimension();
  };
  return !node.is_global() && std::ranges::none_of(InputsOf(node), is_special) &&
         std::ranges::none_of(node.results(), is_special);
}

std::optional<int> GraphEditor::FeatureOfLength(const Dim& length) const {
  for (const int id : features_) {
    if (value(id).shape_size() > 1 && shape(id)[1] == length) return id;
  }
  return std::nullopt;
}

std::optional<int> GraphEditor::SampleWeightOf(const v1::Objective& objective) const {
  if (target_.in_training) {
    return objective.has_sample_weight() ? std::optional(objective.sample_weight()) : std::nullopt;
  }
  if (!objective.has_eval_sample_weight()) return std::nullopt;
  return objective.eval_sample_weight();
}

bool GraphEditor::MayReplaceLosses(const v1::Objective& objective) const {
  const std::optional<int> weight = SampleWeightOf(objective);
  // Without a divisor of its own, an objective is divided by the number of its losses. Metrics need
  // the weights in the shape of the predictions.
  const bool has_divisor =
      objective.has_no_divisor() ||
      (target_.in_training ? objective.has_counted() : objective.has_eval_counted());
  return weight && has_divisor && (target_.in_training || !objective.has_prediction()) &&
         IsFromData(*weight) && shape(*weight) == shape(objective.losses());
}

void GraphEditor::ReplaceLosses(v1::Objective& objective, int losses, int sample_weight) const {
  objective.set_losses(losses);
  if (target_.in_training) {
    objective.set_sample_weight(sample_weight);
  } else {
    objective.set_eval_sample_weight(sample_weight);
  }
}

std::optional<int> GraphEditor::SoleObjectiveOf(int value) const {
  if (!target_.in_training || readers_[value] != 1) return std::nullopt;
  const auto found = std::ranges::find(graph_.objectives(), value, &v1::Objective::losses);
  if (found == graph_.objectives().end()) return std::nullopt;
  return found - graph_.objectives().begin();
}

v1::Node& GraphEditor::Keep(const v1::Node& node) { return *graph_.add_nodes() = node; }

void GraphEditor::PlaceBeside(const v1::Node& node) {
  place_.set_scope(node.scope());
  place_.set_origin(node.origin());
  place_.set_block(node.block());
}

v1::Node& GraphEditor::AddNode(std::string_view op, const std::vector<Arg>& arguments, int result) {
  v1::Node& node = Keep(place_);
  node.set_op(op);
  for (const Arg& argument : arguments) *node.add_arguments() = argument.proto;
  node.add_results(result);
  return node;
}

int GraphEditor::AddValue(const Shape& shape, v1::DataType type) {
  v1::Value& added = *graph_.add_values();
  added.set_form(v1::Value::TENSOR);
  added.set_type(type);
  SetShape(shape, added);
  return graph_.values_size() - 1;
}

int GraphEditor::AddValueLike(int like, v1::DataType type) {
  v1::Value& added = *graph_.add_values() = value(like);
  added.clear_source();
  added.set_type(type);
  return graph_.values_size() - 1;
}

int GraphEditor::Add(std::string_view op, const std::vector<Arg>& arguments, const Shape& shape,
                     v1::DataType type) {
  return AddNode(op, arguments, AddValue(shape, type)).results(0);
}

int GraphEditor::AddNumber(std::string_view op, const std::vector<Arg>& arguments) {
  const int number = Add(op, arguments, {}, v1::INT64);
  graph_.mutable_values(number)->set_form(v1::Value::SCALAR);
  return number;
}

RequestedValues GraphEditor::Wanted() const {
  return target_.in_training ? TrainingResults(graph_) : EvaluationResults(graph_);
}

void GraphEditor::DropUnneededNodes() {
  const std::vector<bool> needed = NodesNeededFor(graph_, Wanted());
  auto& nodes = *graph_.mutable_nodes();
  int kept = 0;
  for (int n = 0; n < nodes.size(); ++n) {
    if (needed[n]) nodes.SwapElements(kept++, n);
  }
  nodes.DeleteSubrange(kept, nodes.size() - kept);
}

void GraphEditor::Describe(const v1::Node& node) {
  const std::vector<int> inputs = InputsOf(node);
  for (const int input : inputs) ++readers_[input];
  const auto is_gated = [&](int id) -> bool { return is_gated_[id]; };
  const bool gated =
      ops::Has(node, v1::Trait::JOINS_BRANCHES)
          ? is_gated(ops::ArgumentOf(node, "condition").value())
          : ops::Has(node, v1::Trait::STARTS_BRANCH) || std::ranges::any_of(inputs, is_gated);
  for (const int result : node.results()) is_gated_[result] = gated;
  const v1::PrecisionRule::Kind rule = ops::DefinitionOf(node).precision();
  const bool is_cheap =
      ops::IsAten(node.op())
          ? rule != v1::PrecisionRule::LOW && rule != v1::PrecisionRule::NORMALIZATION
          : ops::Is(node, {"gradmesh.arithmetic", "gradmesh.check_range", "gradmesh.constant",
                           "gradmesh.real_positions"});
  const bool is_from_data = is_cheap && IsOrdinary(node) &&
                            std::ranges::all_of(inputs, [&](int id) { return IsFromData(id); });
  for (const int result : node.results()) is_from_data_[result] = is_from_data;
}

}  // namespace gradmesh
