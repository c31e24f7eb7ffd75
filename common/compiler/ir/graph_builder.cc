#include "common/compiler/ir/graph_builder.h"

#include <algorithm>
#include <map>

#include "absl/log/absl_check.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/compiler/ir/known_sizes.h"
#include "common/compiler/ir/sizes.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {

GraphValue GraphBuilder::Feature(const std::string& name) {
  const v1::FeatureSummary::Form form = SummaryOf(name).form();
  const v1::DataType type = form == v1::FeatureSummary::IDS ? v1::INT64 : v1::FLOAT32;
  for (int id = 0; id < program_.graph().values_size(); ++id) {
    const v1::Value& value = program_.graph().values(id);
    if (value.has_feature() && value.feature() == name && value.type() == type) return At(id);
  }
  v1::Value& value = AddValue(FeatureShape(name), type);
  value.set_feature(name);
  if (form == v1::FeatureSummary::SPARSE) value.set_form(v1::Value::SPARSE);
  return Last();
}

const v1::FeatureSummary& GraphBuilder::SummaryOf(const std::string& feature) const {
  return data_.features().at(feature);
}

Shape GraphBuilder::FeatureShape(const std::string& name) const {
  const v1::FeatureSummary& summary = SummaryOf(name);
  Shape shape = {Dim::Rows()};
  shape.insert(shape.end(), summary.shape().begin(), summary.shape().end());
  if (summary.lengths_key() != 0) {
    std::string first = name;
    for (const auto& [other_name, other] : data_.features()) {
      if (other.lengths_key() == summary.lengths_key()) first = std::min(first, other_name);
    }
    shape[1].symbol = absl::StrCat("len(", first, ")");
  }
  return shape;
}

int64_t GraphBuilder::SizeInTraining(const Dim& dim) const {
  std::map<std::string, int64_t> longest;
  for (const auto& [name, summary] : data_.features()) {
    if (summary.lengths_key() == 0) continue;
    int64_t& length = longest[FeatureShape(name)[1].symbol];
    length = std::max(length, LongestKnownRow(summary));
  }
  std::map<std::string, std::string> numerals;
  for (const auto& [symbol, length] : longest) numerals[symbol] = absl::StrCat(length);
  const Dim known = Substituted({dim.size, absl::StrReplaceAll(dim.symbol, numerals)}, {});
  return std::max<int64_t>(1, std::min(known.size, dim.size));
}

GraphValue GraphBuilder::Variable(const v1::Variable& variable) {
  for (; indexed_values_ < graph().values_size(); ++indexed_values_) {
    const v1::Value& value = graph().values(indexed_values_);
    if (value.has_variable()) value_of_variable_.emplace(value.variable(), indexed_values_);
  }
  const auto known = value_of_variable_.find(variable.name());
  if (known != value_of_variable_.end()) return At(known->second);
  *program_.add_variables() = variable;
  AddValue({variable.shape().begin(), variable.shape().end()}, variable.type())
      .set_variable(variable.name());
  return Last();
}

GraphValue GraphBuilder::Op(std::string_view op, const std::vector<Arg>& arguments,
                            const Shape& shape, v1::DataType type) {
  ABSL_CHECK(ops::IsAllowed(op)) << "the registry has no operator " << op;
  v1::Node& node = *program_.mutable_graph()->add_nodes();
  node.set_op(op);
  node.set_scope(scope_);
  for (const Arg& argument : arguments) *node.add_arguments() = argument.proto;
  GraphValue result = AddResult(shape);
  program_.mutable_graph()->mutable_values(result.id)->set_type(result.type = type);
  return result;
}

GraphValue GraphBuilder::Call(std::string_view op, const std::vector<NamedArg>& arguments,
                              const Shape& shape, v1::DataType type) {
  const v1::Operator& definition = ops::DefinitionOf(op);
  std::vector<Arg> ordered(definition.arguments_size(), Arg(std::nullopt));
  for (const auto& [name, value] : arguments) ordered[ops::PositionOf(definition, name)] = value;
  GraphValue result = Op(op, ordered, shape, type);
  ABSL_CHECK_OK(ops::CheckArguments(*graph().nodes().rbegin())) << op;
  return result;
}

GraphValue GraphBuilder::AddResult(const Shape& shape) {
  program_.mutable_graph()->mutable_nodes()->rbegin()->add_results(program_.graph().values_size());
  AddValue(shape, v1::FLOAT32);
  return Last();
}

GraphValue GraphBuilder::Unsqueeze(const GraphValue& tensor, int axis) {
  Shape shape = tensor.shape;
  shape.insert(axis < 0 ? shape.end() + axis + 1 : shape.begin() + axis, 1);
  return Op("aten.unsqueeze.default", {tensor, axis}, shape, tensor.type);
}

GraphValue GraphBuilder::Size(const GraphValue& tensor, int axis) {
  GraphValue size = Op("aten.sym_size.int", {tensor, axis}, {}, v1::INT64);
  program_.mutable_graph()->mutable_values(size.id)->set_form(v1::Value::SCALAR);
  return size;
}

void GraphBuilder::AddObjective(const GraphValue& losses, double weight) {
  v1::Objective& objective = *program_.mutable_graph()->add_objectives();
  objective.set_losses(losses.id);
  objective.set_weight(weight);
}

GraphValue GraphBuilder::Cast(const GraphValue& tensor, v1::DataType type) {
  return tensor.type == type ? tensor : Op("aten.to.dtype", {tensor, type}, tensor.shape, type);
}

GraphValue GraphBuilder::At(int id) const {
  const v1::Value& value = program_.graph().values(id);
  return {.id = id,
          .shape = ShapeOf(value),
          .type = value.type(),
          .sparse = value.form() == v1::Value::SPARSE,
          .has_rows = value.has_row_dimension(),
          .feature = value.feature()};
}

v1::Value& GraphBuilder::AddValue(const Shape& shape, v1::DataType type) {
  v1::Value& value = *program_.mutable_graph()->add_values();
  value.set_form(v1::Value::TENSOR);
  value.set_type(type);
  SetShape(shape, value);
  return value;
}

}  // namespace gradmesh
