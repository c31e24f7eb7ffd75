#include "common/compiler/ops/registry.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/log/absl_check.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ops/operators.inc"
#include "google/protobuf/text_format.h"

namespace gradmesh::ops {
namespace {

using DefinitionsByName = absl::flat_hash_map<std::string_view, const v1::Operator*>;

const DefinitionsByName& Definitions() {
  static const auto* const definitions = [] {
    auto* by_name = new DefinitionsByName;
    for (const v1::Operator& each : Registry().op()) {
      ABSL_CHECK(each.rows() && each.sharding() && each.precision() && each.saves())
          << each.name() << " must state rows, sharding, precision and saves";
      ABSL_CHECK(by_name->emplace(each.name(), &each).second) << each.name() << " is defined twice";
    }
    return by_name;
  }();
  return *definitions;
}

int FindParameter(const v1::Operator& definition, std::string_view name) {
  for (int position = 0; position < definition.arguments_size(); ++position) {
    if (ParameterAt(definition, position).name == name) return position;
  }
  return -1;
}

// A number may also be a value of the graph, since sizes are computed while the graph runs.
bool HasSchemaType(const v1::Argument& argument, std::string_view type) {
  if (type.ends_with("?")) {
    return argument.kind_case() == v1::Argument::KIND_NOT_SET ||
           HasSchemaType(argument, type.substr(0, type.size() - 1));
  }
  if (type.ends_with("[]")) {
    return argument.has_list() &&
           std::ranges::all_of(argument.list().items(), [&](const v1::Argument& item) {
             return HasSchemaType(item, type.substr(0, type.size() - 2));
           });
  }
  if (type == "Tensor") return argument.has_value();
  if (type == "bool") return argument.has_flag();
  if (type == "str") return argument.has_text();
  if (type == "int") return argument.has_integer() || argument.has_value();
  ABSL_CHECK(type == "float" || type == "Scalar") << "the registry has the unknown type " << type;
  return argument.has_real() || argument.has_integer() || argument.has_value();
}

}  // namespace

const v1::OperatorRegistry& Registry() {
  static const auto* const registry = [] {
    auto* parsed = new v1::OperatorRegistry;
    ABSL_CHECK(google::protobuf::TextFormat::ParseFromString(kOperatorsText, parsed));
    return parsed;
  }();
  return *registry;
}

const v1::Operator& DefinitionOf(std::string_view op) {
  // An ATen node names an overload, and all overloads share one definition.
  const auto found = Definitions().find(IsAten(op) ? op.substr(0, op.rfind('.')) : op);
  return found == Definitions().end() ? v1::Operator::default_instance() : *found->second;
}

bool IsAllowed(std::string_view op) {
  return !DefinitionOf(op).name().empty() && !op.starts_with("lowered.");
}

bool Has(const v1::Node& node, v1::Trait::Kind trait) {
  return std::ranges::count(DefinitionOf(node).traits(), trait) > 0;
}

bool Is(const v1::Node& node, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    ABSL_CHECK(Definitions().contains(name)) << "the registry has no operator " << name;
  }
  return std::ranges::count(names, DefinitionOf(node).name()) > 0;
}

Parameter ParameterAt(const v1::Operator& definition, int position) {
  const std::string_view declared = definition.arguments(position);
  const size_t space = declared.find(' ');
  if (space == std::string_view::npos) return {.name = declared};
  return {declared.substr(0, space), declared.substr(space + 1)};
}

bool HasParameter(const v1::Operator& definition, std::string_view name) {
  return FindParameter(definition, name) >= 0;
}

int PositionOf(const v1::Operator& definition, std::string_view name) {
  const int position = FindParameter(definition, name);
  ABSL_CHECK_GE(position, 0) << "the operator " << definition.name() << " has no argument " << name;
  return position;
}

const v1::Argument& ArgumentOf(const v1::Node& node, std::string_view name) {
  const int position = PositionOf(DefinitionOf(node), name);
  return position < node.arguments_size() ? node.arguments(position)
                                          : v1::Argument::default_instance();
}

v1::Argument& MutableArgument(v1::Node& node, std::string_view name) {
  return node.mutable_arguments()->at(PositionOf(DefinitionOf(node), name));
}

absl::Status CheckArguments(const v1::Node& node) {
  if (IsAten(node.op())) return absl::OkStatus();
  const v1::Operator& definition = DefinitionOf(node);
  if (node.arguments_size() != definition.arguments_size()) {
    return BadInput("it has ", Counted(node.arguments_size(), "argument"), ", but takes ",
                    definition.arguments_size());
  }
  for (int position = 0; position < node.arguments_size(); ++position) {
    const Parameter parameter = ParameterAt(definition, position);
    if (!HasSchemaType(node.arguments(position), parameter.type)) {
      return BadInput("its argument ", Quoted(parameter.name), " must have the type ",
                      parameter.type);
    }
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::ops
