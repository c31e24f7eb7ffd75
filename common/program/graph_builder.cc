#include "common/program/graph_builder.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace gradmesh {

Term GraphBuilder::Feature(const std::string& name) {
  const v1::FeatureSummary::Form form = SummaryOf(name).form();
  const v1::DataType type = form == v1::FeatureSummary::IDS ? v1::INT64 : v1::FLOAT32;
  for (int id = 0; id < program_.graph().values_size(); ++id) {
    const v1::Value& value = program_.graph().values(id);
    if (value.has_feature() && value.feature() == name && value.type() == type) return At(id);
  }
  if (SummaryOf(name).lengths_key() != 0) {
    Warn(absl::StrCat("the rows of ", Quoted(name),
                      " vary in length, and nothing masks their padding"));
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

Term GraphBuilder::Variable(const v1::Variable& variable) {
  *program_.add_variables() = variable;
  AddValue({variable.shape().begin(), variable.shape().end()}, variable.type())
      .set_variable(variable.name());
  return Last();
}

Term GraphBuilder::Op(std::string_view op, const std::vector<Arg>& arguments, const Shape& shape,
                      v1::DataType type) {
  v1::Node& node = *program_.mutable_graph()->add_nodes();
  node.set_op(op);
  node.set_scope(scope_);
  for (const Arg& argument : arguments) *node.add_arguments() = argument.proto;
  node.add_results(program_.graph().values_size());
  AddValue(shape, type);
  return Last();
}

Term GraphBuilder::Cast(const Term& term, v1::DataType type) {
  return term.type == type ? term : Op("aten.to.dtype", {term, type}, term.shape, type);
}

Term GraphBuilder::At(int id) const {
  const v1::Value& value = program_.graph().values(id);
  return {.id = id,
          .shape = ShapeOf(value),
          .type = value.type(),
          .sparse = value.form() == v1::Value::SPARSE,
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
