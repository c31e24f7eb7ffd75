#ifndef GRADMESH_COMMON_COMPILER_LAYERS_LAYER_LIST_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_LAYER_LIST_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Translates a job's `model.layers` into nodes and variables. Returns the output of each layer by
// its name, and any recurrent states as LAYER.STATE. An error is INVALID_ARGUMENT and names the
// layer; the graph is then incomplete.
absl::StatusOr<std::map<std::string, GraphValue>> AddLayers(const v1::ModelSpec& model,
                                                            GraphBuilder& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_LAYER_LIST_H_
