#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_LOSS_METRICS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_LOSS_METRICS_H_

#include "absl/status/status.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// Ranks compute the metrics of a loss outside the graph, from Objective.prediction and
// Objective.label. These functions check the metrics and prepare their inputs.

// Returns INVALID_ARGUMENT for a metric that means nothing for the loss, such as accuracy for mse.
absl::Status CheckMetricsFitLoss(const v1::LossSpec& spec);

// Undoes the scaling of a normalized label on a prediction or a label, so that the metrics of a
// regression are in the units of the data. They see only differences, and so need no offset.
// Returns `tensor` itself if the label is not scaled, or the loss has no metrics.
GraphValue Unscaled(const v1::LossSpec& spec, const GraphValue& tensor, GraphBuilder& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_LOSS_METRICS_H_
