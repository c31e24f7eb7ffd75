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
  // What the plans of running jobs take of its host's memory.
  int64_t used_memory = 0;
};

struct Demand {
  auto operator<=>(const Demand&) const = default;

  int ranks = 1;
  int min_ranks = 1;
  // The number of ranks is a multiple of this, and so many should share a host.
  int group = 1;
  v1::DeviceType device = v1::CPU;
  std::string gpu_model;
  // What planning has shown: workers with at most so much memory will not do, and a rank takes so
  // much of its host's.
  int64_t too_small = 0;
  int64_t rank_bytes = 0;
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

bool AnyHasGpus(const std::vector<Vacancy>& vacancies);
// That which a plan for this device must fit into.
int64_t MemoryOf(const v1::WorkerInfo& worker, v1::DeviceType device);
// How many more ranks of so many bytes fit beside the jobs that its host has.
int64_t RanksThatFit(const Vacancy& vacancy, int64_t rank_bytes);

// Gives a job at least its fewest seats or none, on as few hosts as will do.
std::vector<Seat> SeatsFor(const Demand& demand, const std::vector<Vacancy>& vacancies);
// The same with a reason, which takes much longer.
Placement Place(const Demand& demand, const std::vector<Vacancy>& vacancies);
// Returns the seats on exactly these GPUs, in their order, or none unless the demand may have all.
std::vector<Seat> SeatsOn(const google::protobuf::RepeatedPtrField<std::string>& gpus,
                          const Demand& demand, const std::vector<Vacancy>& vacancies);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SCHEDULER_H_
