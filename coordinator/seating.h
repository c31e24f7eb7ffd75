#ifndef GRADMESH_COORDINATOR_SEATING_H_
#define GRADMESH_COORDINATOR_SEATING_H_

#include <vector>

#include "coordinator/planner/planner.h"
#include "coordinator/scheduler.h"

// Where the scheduler and the planner meet: seats in which a prepared job fits.
namespace gradmesh::coordinator {

struct Seating {
  std::vector<Seat> seats;
  CostedPlan costed;
};

// For training. "auto" means CUDA if any worker has a GPU, even a busy one.
Demand DemandOf(const v1::JobRecord& record, bool cluster_has_gpus);
// Takes what the job's new attempt holds out of the vacancies.
void Occupy(const v1::JobRecord& record, std::vector<Vacancy>& vacancies);
Hardware HardwareOf(const std::vector<Seat>& seats);

// Gives as many seats as SeatsFor does, but on the job's last GPUs if it can have them all, because
// NCCL's order of summing follows the placement.
std::vector<Seat> PreferredSeats(const v1::JobRecord& record, const Demand& demand,
                                 const std::vector<Vacancy>& vacancies);
// Returns whether each rank has the GPU that it had in the job's latest attempt on GPUs.
bool AreLastGpus(const v1::JobRecord& record, const std::vector<Seat>& seats);

// FindSeating keeps the job's last GPUs and plan where it can, because they give the same bits. If
// the job does not fit, it tries without the workers that have the least memory. `demand` gains
// what it finds out about memory.
absl::StatusOr<Seating> FindSeating(const v1::JobRecord& record,
                                    const std::vector<Vacancy>& vacancies, Demand& demand);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SEATING_H_
