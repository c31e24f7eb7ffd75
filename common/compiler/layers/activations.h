#ifndef GRADMESH_COMMON_COMPILER_LAYERS_ACTIVATIONS_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_ACTIVATIONS_H_

#include <string>

#include "absl/status/statusor.h"
#include "common/compiler/ir/graph_builder.h"

namespace gradmesh {

// Applies the activation that Keras calls `name`.
absl::StatusOr<Term> Activate(GraphBuilder& graph, const std::string& name, const Term& x);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_ACTIVATIONS_H_
