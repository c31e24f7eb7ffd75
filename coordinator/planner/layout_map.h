#ifndef GRADMESH_COORDINATOR_PLANNER_LAYOUT_MAP_H_
#define GRADMESH_COORDINATOR_PLANNER_LAYOUT_MAP_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::coordinator {

// Applies a job's `layout.map`. Returns, for each variable, the layout of the first rule that
// matches it, with no use chosen yet. Returns INVALID_ARGUMENT for a rule that matches no variable
// or does not fit its shape.
absl::StatusOr<std::vector<std::optional<v1::VariablePlan>>> ApplyLayoutMap(
    const v1::LayoutSpec& layout, const v1::Program& program);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PLANNER_LAYOUT_MAP_H_
