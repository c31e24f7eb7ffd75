#ifndef GRADMESH_COMMON_COMPILER_FRONTEND_DATA_CHECKS_H_
#define GRADMESH_COMMON_COMPILER_FRONTEND_DATA_CHECKS_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "common/compiler/ir/shape.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/program.pb.h"

// These functions check the summary of a job's data against its Program, so that a bad id or label
// is reported before training starts. Errors are INVALID_ARGUMENT, and name the place in the data
// if one cell is at fault.
namespace gradmesh {

// Returns text such as `the output "score" with shape [B, 1]`, for an error message.
std::string DescribeOutput(const v1::LossSpec& loss, const Shape& shape);

// Refuses ids that lie outside the embedding tables that they index.
absl::Status CheckIds(const v1::Graph& graph, const v1::DataSummary& data);

// Refuses a feature that must hold numbers, but gives vocabulary ids that differ from the numbers
// in the file. Two named classes may stand for 0 and 1, and a job with `sort_classes` asks for the
// ids. `role` is the key of the job that names the feature.
absl::Status CheckHoldsNumbers(std::string_view role, const std::string& name,
                               const v1::DataSpec& data, const v1::FeatureSummary& summary);

struct LabelRange {
  double smallest;
  double largest;
  // States the range for an error message.
  std::string rule;
};

// Returns the range of labels for which the loss is defined, given the shape of the output. Returns
// nothing if the loss takes any number.
std::optional<LabelRange> RangeOfLabels(const v1::LossSpec& loss, const Shape& output,
                                        const v1::FeatureSummary& labels, bool some_are_masked);

// Refuses labels that the loss is not defined for. If `some_are_masked`, only a step can tell which
// labels count, so their range is left for the graph to check.
absl::Status CheckLabels(const v1::LossSpec& loss, const Shape& output,
                         const v1::FeatureSummary& labels, bool some_are_masked);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_COMPILER_FRONTEND_DATA_CHECKS_H_
