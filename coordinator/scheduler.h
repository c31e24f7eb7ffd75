#ifndef GRADMESH_COORDINATOR_SCHEDULER_H_
#define GRADMESH_COORDINATOR_SCHEDULER_H_

#include <string>
#include <vector>

#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::coordinator {

struct Vacancy {
  const v1::WorkerInfo* worker;
  int free_slots;
  std::vector<const v1::Gpu*> free_gpus;
  // If there is a reason, it gets no work.
  std::string why_unavailable;
  // It has lately failed or come and gone, so it gets work only if that cannot start without it.
  bool is_doubtful = false;
};

struct Demand {
  int ranks = 1;
  int min_ranks = 1;
  // The number of ranks is a multiple of this, and so many should share a host.
  int group = 1;
  v1::DeviceType device = v1::CPU;
};

struct Seat {
  const v1::WorkerInfo* worker;
  const v1::Gpu* gpu;  // Null on the CPU.
};

struct Placement {
  // For each rank, host by host; empty if too few fit.
  std::vector<Seat> seats;
  // Then, why; and whether they will fit once running jobs have ended.
  std::string reason;
  bool fits_later = false;
};

// "auto" means CUDA if any worker has a GPU, even a busy one.
v1::DeviceType DeviceFor(const v1::ResourceSpec& resources, const std::vector<Vacancy>& vacancies);

// Gives a job at least its fewest seats or none, on as few hosts as will do.
Placement Place(const Demand& demand, const std::vector<Vacancy>& vacancies);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SCHEDULER_H_
