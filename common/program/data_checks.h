#ifndef GRADMESH_COMMON_PROGRAM_DATA_CHECKS_H_
#define GRADMESH_COMMON_PROGRAM_DATA_CHECKS_H_

#include "absl/status/status.h"
#include "common/program/shape.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/program.pb.h"

// Finds the cells that a Program cannot take, before it meets them.
namespace gradmesh {

// Those outside their tables.
absl::Status CheckIds(const v1::Graph& graph, const v1::DataSummary& data);

// Those that the loss of an output of this shape is not defined for.
absl::Status CheckLabels(const v1::LossSpec& loss, const Shape& output,
                         const v1::FeatureSummary& labels);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_PROGRAM_DATA_CHECKS_H_
