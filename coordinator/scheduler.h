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
};

struct Demand {
  int ranks = 1;
  v1::DeviceType device = v1::CPU;
};

struct Seat {
  const v1::WorkerInfo* worker;
  const v1::Gpu* gpu;  // Null on the CPU.
};

struct Placement {
  // For each rank; empty if the ranks do not all fit.
  std::vector<Seat> seats;
  // Then, why not; and whether they will fit once running jobs have ended.
  std::string reason;
  bool fits_later = false;
};

// "auto" means CUDA if any worker has a GPU, even a busy one.
v1::DeviceType DeviceFor(const v1::ResourceSpec& resources, const std::vector<Vacancy>& vacancies);

// Gives a job all its seats or none, on one host, and takes them from `vacancies`.
Placement Place(const Demand& demand, std::vector<Vacancy>& vacancies);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SCHEDULER_H_
