#ifndef GRADMESH_COORDINATOR_SCHEDULING_ALLOCATION_H_
#define GRADMESH_COORDINATOR_SCHEDULING_ALLOCATION_H_

#include <optional>
#include <vector>

#include "coordinator/scheduling/placement.h"
#include "coordinator/scheduling/plan_cache.h"

namespace gradmesh::coordinator {

// The places of a job's ranks, together with a plan that fits their memory.
struct Allocation {
  std::vector<RankPlacement> ranks;
  CostedPlan costed;
};

// Returns what the job needs to train. "auto" means CUDA if any worker has a GPU, even a busy one.
Demand DemandOf(const v1::JobRecord& record, bool cluster_has_gpus);
// Returns the threads and the memory that the worst-placed rank has.
Hardware HardwareOf(const std::vector<RankPlacement>& ranks);

// Places as many ranks as PlaceRanks does, but on the job's last GPUs if it can have them all,
// because NCCL's order of summing follows the placement.
std::vector<RankPlacement> PlacePreferringLastGpus(const v1::JobRecord& record,
                                                   const Demand& demand,
                                                   const std::vector<FreeCapacity>& capacity);
// Returns whether each rank has the GPU that it had in the job's latest attempt on GPUs.
bool AreLastGpus(const v1::JobRecord& record, const std::vector<RankPlacement>& ranks);

// Finds places and a plan for a compiled job. It keeps the job's last GPUs and plan where it can,
// because they give the same bits. If the job does not fit, it tries again without the workers that
// have the least memory, and adds what it learns about memory to `demand`.
//
// Returns nullopt if it needs a plan that `plans` does not have yet. Call it again once the planner
// has answered.
std::optional<absl::StatusOr<Allocation>> FindAllocation(const v1::JobRecord& record,
                                                         const std::vector<FreeCapacity>& capacity,
                                                         PlanCache& plans, Demand& demand);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SCHEDULING_ALLOCATION_H_
