#ifndef GRADMESH_COMMON_COMPILER_LAYERS_LAYER_LIST_H_
#define GRADMESH_COMMON_COMPILER_LAYERS_LAYER_LIST_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Adds a job's layers to the graph, and returns their outputs by name.
absl::StatusOr<std::map<std::string, Term>> AddLayers(const v1::ModelSpec& model,
                                                      GraphBuilder& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_LAYERS_LAYER_LIST_H_
