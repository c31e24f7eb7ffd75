#include "common/compiler/passes/mixed_precision.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

class MixedPrecisionPass {
 public:
  MixedPrecisionPass(v1::Program& program, v1::DataType type)
      : graph_(*program.mutable_graph()),
        type_(type),
        variable_of_(VariableOfValues(program)),
        is_low_(graph_.values_size()),
        is_weight_(graph_.values_size()),
        comes_from_matrix_(graph_.values_size()) {
    for (int value = 0; value < graph_.values_size(); ++value) {
      if (variable_of_[value] < 0) continue;
      const v1::Variable& variable = program.variables(variable_of_[value]);
      is_weight_[value] = variable.trainable();
      comes_from_matrix_[value] = variable.shape_size() > 1 && variable.contents().empty();
    }
  }

  void Run() {
    auto nodes = std::move(*graph_.mutable_nodes());
    graph_.clear_nodes();
    std::vector<bool> takes_low;
    for (v1::Node& node : nodes) takes_low.push_back(Decide(node));
    ChooseVariableTypes(nodes, takes_low);
    for (int value = 0; value < std::ssize(is_low_); ++value) {
      if (is_low_[value]) graph_.mutable_values(value)->set_type(type_);
    }
    for (int n = 0; n < nodes.size(); ++n) {
      for (v1::Argument& argument : *nodes[n].mutable_arguments()) {
        if (takes_low[n]) CastDown(argument, nodes[n]);
      }
      *graph_.add_nodes() = std::move(nodes[n]);
    }
    for (v1::Objective& objective : *graph_.mutable_objectives()) {
      objective.set_losses(CastUp(objective.losses()));
      if (objective.has_prediction()) objective.set_prediction(CastUp(objective.prediction()));
    }
  }

 private:
  bool IsFloat32(int value) const {
    return graph_.values(value).type() == v1::FLOAT32 &&
           graph_.values(value).form() == v1::Value::TENSOR;
  }

  // Returns whether an argument would overflow 16 bits, as the huge negative number of a mask does.
  bool HasLargeNumber(const v1::Node& node) const {
    const double largest = type_ == v1::FLOAT16 ? 65504 : 3e38;
    return std::ranges::any_of(node.arguments(), [&](const v1::Argument& argument) {
      const double size = std::abs(argument.real() + static_cast<double>(argument.integer()));
      return std::isfinite(size) && size > largest;
    });
  }

  // Chooses the types of a node's results. Returns whether the node takes all its floats in 16
  // bits.
  bool Decide(v1::Node& node) {
    const v1::PrecisionRule::Kind rule = ops::DefinitionOf(node).precision();
    std::vector<int> floats = InputsOf(node);
    std::erase_if(floats, [&](int value) { return !IsFloat32(value); });
    const auto is_low = [&](int value) -> bool { return is_low_[value]; };
    const bool has_low = std::ranges::any_of(floats, is_low);
    // A bias or a scale follows the activations that it meets.
    const bool follows =
        has_low && rule == v1::PrecisionRule::AS_INPUTS && !HasLargeNumber(node) &&
        std::ranges::all_of(floats, [&](int value) { return is_low_[value] || is_weight_[value]; });
    // A product that depends on no weight matrix stays float32, since it computes something exact,
    // such as rotary angles.
    const bool has_matrix =
        std::ranges::any_of(floats, [&](int value) -> bool { return comes_from_matrix_[value]; });
    for (const int result : node.results()) comes_from_matrix_[result] = has_matrix;
    const bool is_product =
        has_matrix && rule == v1::PrecisionRule::LOW && IsFloat32(node.results(0));
    const bool takes_low = !node.keeps_precision() && (follows || is_product);
    const bool gives_low =
        takes_low || (!node.keeps_precision() && rule == v1::PrecisionRule::NORMALIZATION);
    for (const int result : node.results()) is_low_[result] = gives_low && IsFloat32(result);
    node.set_widens(!takes_low && (has_low || gives_low));
    return takes_low;
  }

  void ChooseVariableTypes(const google::protobuf::RepeatedPtrField<v1::Node>& nodes,
                           const std::vector<bool>& takes_low) {
    std::map<int, bool> all_take_low;
    for (int n = 0; n < nodes.size(); ++n) {
      for (const int value : InputsOf(nodes[n])) {
        if (variable_of_[value] < 0 || !IsFloat32(value)) continue;
        all_take_low.try_emplace(value, true).first->second &= takes_low[n];
      }
    }
    for (const auto& [value, all] : all_take_low) is_low_[value] = all;
  }

  void CastDown(v1::Argument& argument, const v1::Node& user) {
    if (argument.has_value() && IsFloat32(argument.value())) {
      const auto [entry, is_new] = low_copies_.try_emplace(argument.value());
      if (is_new) entry->second = Cast(argument.value(), type_, user);
      argument.set_value(entry->second);
    }
    if (!argument.has_list()) return;
    for (v1::Argument& item : *argument.mutable_list()->mutable_items()) CastDown(item, user);
  }

  int CastUp(int value) {
    return is_low_[value] ? Cast(value, v1::FLOAT32, *graph_.nodes().rbegin()) : value;
  }

  int Cast(int value, v1::DataType type, const v1::Node& beside) {
    v1::Value& result = *graph_.add_values();
    result = graph_.values(value);
    result.clear_source();
    result.set_type(type);
    v1::Node& node = *graph_.add_nodes();
    node.set_op("aten.to.dtype");
    node.set_scope(beside.scope());
    node.set_origin(beside.origin());
    node.set_is_global(result.is_global());
    node.add_arguments()->set_value(value);
    node.add_arguments()->set_type(type);
    node.add_results(graph_.values_size() - 1);
    return node.results(0);
  }

  v1::Graph& graph_;
  const v1::DataType type_;
  // These vectors are indexed by the positions that values had before the pass.
  const std::vector<int> variable_of_;
  std::vector<bool> is_low_;
  std::vector<bool> is_weight_;
  std::vector<bool> comes_from_matrix_;
  std::map<int, int> low_copies_;
};

}  // namespace

v1::Program InPrecision(v1::Program program, v1::DataType type) {
  if (type != v1::FLOAT32) MixedPrecisionPass(program, type).Run();
  return program;
}

}  // namespace gradmesh
