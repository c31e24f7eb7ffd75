#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_DATA_CHECKS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_DATA_CHECKS_H_

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "common/compiler/ir/shape.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/program.pb.h"

// Finds the cells that a Program cannot take, before it meets them.
namespace gradmesh {

// Such as `the output "score" with shape [B, 1]`, for error messages.
std::string DescribeOutput(const v1::LossSpec& loss, const Shape& shape);

// Refuses ids outside their tables.
absl::Status CheckIds(const v1::Graph& graph, const v1::DataSummary& data);

struct LabelRange {
  double smallest;
  double largest;
  // States the range for an error message.
  std::string rule;
};

// Returns the labels that the loss of an output of this shape is defined for, unless all are.
std::optional<LabelRange> RangeOfLabels(const v1::LossSpec& loss, const Shape& output,
                                        const v1::FeatureSummary& labels, bool some_are_masked);

// Refuses labels that the loss is not defined for. If `some_are_masked`, only a step can tell which
// labels count, so their range is left for the graph to check.
absl::Status CheckLabels(const v1::LossSpec& loss, const Shape& output,
                         const v1::FeatureSummary& labels, bool some_are_masked);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_DATA_CHECKS_H_
