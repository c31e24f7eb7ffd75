#ifndef GRADMESH_COORDINATOR_SCHEDULER_H_
#define GRADMESH_COORDINATOR_SCHEDULER_H_

#include <string>
#include <vector>

#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::coordinator {

struct Vacancy {
  const v1::WorkerInfo* worker;
  int free_slots;
};

struct Placement {
  // For each rank; empty if the ranks do not all fit.
  std::vector<const v1::WorkerInfo*> workers;
  // Then, why not; and whether they will fit once running jobs have ended.
  std::string reason;
  bool fits_later = false;
};

// Gives a job all its slots or none, on one host, and takes them from `vacancies`.
Placement Place(int ranks, std::vector<Vacancy>& vacancies);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SCHEDULER_H_
