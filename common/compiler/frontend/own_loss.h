#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_OWN_LOSS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_OWN_LOSS_H_

#include "absl/status/statusor.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Adds the metrics of an output that is itself a loss to its finished `objective`. The metrics take
// the predictions, labels and mask of the cross-entropy or regression loss that the output is
// computed from in evaluation, so they follow whatever the module shifts or ignores.
//
// The `label` and `prediction` of `spec` choose among several such loss functions. Returns false if
// they are both given and match none; the caller then compares those two as they are. Returns
// INVALID_ARGUMENT if no loss function, or more than one, is left in any other case.
absl::StatusOr<bool> AddMetricsOfOwnLoss(const v1::LossSpec& spec, const GraphValue& output,
                                         GraphBuilder& graph, v1::Objective& objective);

// Returns the output that the `prediction` of `spec` names, as an evaluation computes it.
absl::StatusOr<GraphValue> NamedPrediction(const v1::LossSpec& spec, const GraphBuilder& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_OWN_LOSS_H_
