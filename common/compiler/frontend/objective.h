#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_OBJECTIVE_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_OBJECTIVE_H_

#include "absl/status/statusor.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Adds the nodes that compute one of a job's losses from `output`, and returns its Objective for
// the caller to add to the graph. `mask` is the one that the job or the exported module gives.
// Returns INVALID_ARGUMENT if the labels, weights, mask or metrics do not fit the loss.
absl::StatusOr<v1::Objective> AddObjective(const v1::LossSpec& spec, const v1::DataSpec& data,
                                           const GraphValue& output,
                                           const std::optional<GraphValue>& mask,
                                           GraphBuilder& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_OBJECTIVE_H_
