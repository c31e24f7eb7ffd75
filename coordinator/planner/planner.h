#ifndef GRADMESH_COORDINATOR_PLANNER_PLANNER_H_
#define GRADMESH_COORDINATOR_PLANNER_PLANNER_H_

#include <cstdint>
#include <stop_token>

#include "absl/status/statusor.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

namespace gradmesh::coordinator {

// What the planner knows of the slots that a job has been given.
struct Hardware {
  int threads_per_rank = 1;
  // The least that a rank has: its share of its host's memory, or 0 if that is not known; and its
  // GPU's, or 0 on the CPU.
  int64_t host_bytes = 0;
  int64_t gpu_bytes = 0;
};

struct CostedPlan {
  v1::Plan plan;
  v1::Estimate estimate;
};

// A pure function. It follows the job's layout, and decides whatever that leaves open: of the plans
// that fit in memory, it prefers those that save it in cheaper ways, and then those that send less.
// If none fits, the error says what would.
absl::StatusOr<CostedPlan> MakePlan(const v1::JobSpec& spec, const v1::DataSummary& data,
                                    const v1::Program& program, const Hardware& hardware,
                                    std::stop_token stop = {});

// Whether a plan fits this hardware too. If so, it changes only what has no effect on the bits.
bool Adapt(const v1::JobSpec& spec, const Hardware& hardware, CostedPlan& costed);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PLANNER_PLANNER_H_
