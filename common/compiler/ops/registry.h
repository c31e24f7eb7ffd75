#ifndef GRADMESH_COMMON_COMPILER_OPS_REGISTRY_H_
#define GRADMESH_COMMON_COMPILER_OPS_REGISTRY_H_

#include <initializer_list>
#include <string_view>

#include "absl/status/status.h"
#include "gradmesh/v1/operators.pb.h"
#include "gradmesh/v1/program.pb.h"

// Reads the operator registry, proto/operators.txtpb. The passes ask it what a node's operator can
// do, and find a node's arguments by name through it.
//
// A name that comes from a Program may be unknown, which VerifyProgram reports. A name that is
// written in our own code must be in the registry, so a misspelt one ends the process instead of
// quietly matching nothing. All functions are thread-safe.
namespace gradmesh::ops {

const v1::OperatorRegistry& Registry();

// Returns the definition of an operator as a node names it, such as "aten.add.Tensor" or
// "gradmesh.linear". The definition of an unknown operator is empty.
const v1::Operator& DefinitionOf(std::string_view op);
inline const v1::Operator& DefinitionOf(const v1::Node& node) { return DefinitionOf(node.op()); }

inline bool IsAten(std::string_view op) { return op.starts_with("aten."); }
// Returns whether a Program may use the operator. Those that only lowering adds do not count.
bool IsAllowed(std::string_view op);

bool Has(const v1::Node& node, v1::Trait::Kind trait);
// Returns whether the node's operator has one of these names, such as "aten.add". Prefer a trait,
// unless the code looks for one particular expression.
bool Is(const v1::Node& node, std::initializer_list<std::string_view> names);

// Describes one entry of Operator.arguments. The type is empty for an ATen operator.
struct Parameter {
  std::string_view type;
  std::string_view name;
};
Parameter ParameterAt(const v1::Operator& definition, int position);
bool HasParameter(const v1::Operator& definition, std::string_view name);
int PositionOf(const v1::Operator& definition, std::string_view name);

// Returns a node's argument. One that an ATen node leaves to its default is empty, like None.
const v1::Argument& ArgumentOf(const v1::Node& node, std::string_view name);
// The node must state this argument.
v1::Argument& MutableArgument(v1::Node& node, std::string_view name);

// Returns INVALID_ARGUMENT unless a node of ours has the arguments of its definition. Ranks check
// the arguments of ATen nodes against LibTorch's schemas instead.
absl::Status CheckArguments(const v1::Node& node);

}  // namespace gradmesh::ops

#endif  // GRADMESH_COMMON_COMPILER_OPS_REGISTRY_H_
