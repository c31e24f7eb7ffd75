#ifndef GRADMESH_COMMON_COMPILER_LAYERS_ACTIVATIONS_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_ACTIVATIONS_H_

#include <string>

#include "absl/status/statusor.h"
#include "common/compiler/ir/graph_builder.h"

namespace gradmesh {

// Applies the activation function that Keras calls `name`, and keeps the mask of `x`. Returns
// INVALID_ARGUMENT if the name is unknown, or if a softmax would run over the batch dimension.
absl::StatusOr<GraphValue> Activate(GraphBuilder& graph, const std::string& name,
                                    const GraphValue& x);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_ACTIVATIONS_H_
