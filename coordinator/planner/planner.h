#ifndef GRADMESH_COORDINATOR_PLANNER_PLANNER_H_
#define GRADMESH_COORDINATOR_PLANNER_PLANNER_H_

#include <cstdint>
#include <stop_token>

#include "absl/status/statusor.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "gradmesh/v1/plan.pb.h"
#include "gradmesh/v1/program.pb.h"

// The planner turns a job's Program into a Plan: the mesh, each variable's layout, the micro-batch
// size and the blocks. It is pure, so the same inputs always give the same Plan.
namespace gradmesh::coordinator {

// Describes the worker slots that a job has been given.
struct Hardware {
  int threads_per_rank = 1;
  // Every rank has at least this share of its host's memory. 0 means that it is not known.
  int64_t host_bytes = 0;
  // Every rank has a GPU with at least this much memory. 0 means that ranks run on CPUs.
  int64_t gpu_bytes = 0;
};

struct CostedPlan {
  v1::Plan plan;
  v1::Estimate estimate;
};

// Follows the job's layout, and decides whatever that leaves open. Of the plans that fit in memory,
// prefers those that save memory in cheaper ways, and then those that communicate less. If none
// fits, returns INVALID_ARGUMENT with what would. A large Program can take seconds, so do not hold
// a lock. Returns CANCELLED soon after a stop is requested.
absl::StatusOr<CostedPlan> MakePlan(const v1::JobSpec& spec, const v1::DataSummary& data,
                                    const v1::Program& program, const Hardware& hardware,
                                    std::stop_token stop = {});

// Moves a plan to other hardware, and returns whether it is known to fit there. Changes only the
// device and the way in which checkpoints are written, so a job that restarts keeps its order of
// summing.
bool Adapt(const v1::JobSpec& spec, const Hardware& hardware, CostedPlan& costed);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PLANNER_PLANNER_H_
