#ifndef GRADMESH_COORDINATOR_PLANNER_BLOCKS_H_
#define GRADMESH_COORDINATOR_PLANNER_BLOCKS_H_

#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::coordinator {

// Sets the block starts of a plan that has all else.
void CutBlocks(const v1::Program& program, v1::Plan& plan);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PLANNER_BLOCKS_H_
