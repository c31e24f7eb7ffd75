#ifndef GRADMESH_COORDINATOR_PLANNER_BLOCKS_H_
#define GRADMESH_COORDINATOR_PLANNER_BLOCKS_H_

#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::coordinator {

// Decides where the graph is cut into blocks (see lowering.h), and sets `block_starts`. The plan's
// variables, its bucket size and `recomputes` must be set.
void CutBlocks(const v1::Program& program, v1::Plan& plan);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PLANNER_BLOCKS_H_
