#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_LOSS_METRICS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_LOSS_METRICS_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "common/compiler/ir/graph_builder.h"
#include "gradmesh/v1/job.pb.h"

// Ranks compute the metrics of a loss outside the graph, from Objective.prediction and
// Objective.label. These functions check the metrics and prepare their inputs.
namespace gradmesh {

enum class LabelKind : uint8_t { kNumbers, kBinary, kClassIds, kClassProbabilities };

// Describes what a loss compares, which decides what its metrics mean.
struct Comparison {
  // Names the loss in errors.
  std::string loss;
  LabelKind labels;
  // The prediction has the classes, or the units, in its last axis. The label has the same shape,
  // or lacks that axis if it holds class ids.
  GraphValue prediction;
  GraphValue label;
  bool predicts_logits = false;
  // Names the feature that `label` is a copy of, or is empty.
  std::string feature;
};

// Returns INVALID_ARGUMENT for a metric that means nothing for such a loss, such as accuracy for
// mse. `units` is the last axis of the prediction.
absl::Status CheckMetricsFit(const v1::LossSpec& spec, std::string_view loss, LabelKind labels,
                             const Dim& units);

// Checks the metrics of `spec`, fills in their defaults, and gives them and their inputs to
// `objective`. The metrics of a regression on a normalized feature are in the units of the data.
absl::Status AddMetrics(const v1::LossSpec& spec, const Comparison& compared, GraphBuilder& graph,
                        v1::Objective& objective);

// Returns the loss that compares `prediction` with the label of `spec` as its metrics suggest. It
// serves a job that names a `prediction` beside a loss that the module computes.
v1::Loss ImpliedLoss(const v1::LossSpec& spec, const GraphValue& prediction,
                     const GraphBuilder& graph);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_LOSS_METRICS_H_
