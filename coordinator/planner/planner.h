#ifndef GRADMESH_COORDINATOR_PLANNER_PLANNER_H_
#define GRADMESH_COORDINATOR_PLANNER_PLANNER_H_

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::coordinator {

// What the planner knows of the slots that a job has been given.
struct Hardware {
  int threads_per_rank = 1;
};

// A pure function. It follows the job's layout, and decides whatever that leaves open.
absl::StatusOr<v1::Plan> MakePlan(const v1::JobSpec& spec, const v1::Program& program,
                                  const Hardware& hardware);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PLANNER_PLANNER_H_
