#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_OBJECTIVE_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_OBJECTIVE_H_

#include "absl/status/statusor.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Adds the nodes that compute one loss of `output`, having checked that the labels fit it.
absl::StatusOr<v1::Objective> AddObjective(const v1::LossSpec& spec, const v1::DataSpec& data,
                                           const Term& output, const std::optional<Term>& mask,
                                           GraphBuilder& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_OBJECTIVE_H_
