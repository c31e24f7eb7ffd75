#ifndef GRADMESH_COORDINATOR_SCHEDULING_PLACEMENT_H_
#define GRADMESH_COORDINATOR_SCHEDULING_PLACEMENT_H_

#include <string>
#include <vector>

#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::coordinator {

// The functions in this file choose a worker and a GPU for each rank of a job. They know nothing of
// the queue or of plans.

// What one worker has free. The pointers lead into the WorkerRegistry, and are valid until its
// revision changes.
struct FreeCapacity {
  const v1::WorkerInfo* worker;
  int free_slots;
  std::vector<const v1::Gpu*> free_gpus;
  // The worker gets no work unless this is empty.
  std::string why_unavailable;
  // A suspect worker has recently failed or reconnected. Only a job that cannot start without it
  // uses it.
  bool is_suspect = false;
  // The bytes of the host's memory that the plans of running jobs take.
  int64_t used_memory = 0;
};

// The resources that a job asks for.
struct Demand {
  auto operator<=>(const Demand&) const = default;

  int ranks = 1;
  int min_ranks = 1;
  // The size of a tensor-parallel group. The number of ranks is a multiple of it, and the ranks of
  // a group should share a host.
  int group = 1;
  v1::DeviceType device = v1::CPU;
  std::string gpu_model;
  // Planning has shown that the job does not fit on a worker with this many bytes or fewer.
  int64_t too_small = 0;
  // Planning has shown that a rank takes this many bytes of its host's memory.
  int64_t rank_bytes = 0;
};

// Where one rank runs.
struct RankPlacement {
  const v1::WorkerInfo* worker;
  const v1::Gpu* gpu;  // Null on the CPU.
};

struct Placement {
  // One entry for each rank, host by host; empty if the job does not fit.
  std::vector<RankPlacement> ranks;
  // If the job does not fit, these say why, and whether it will once running jobs have ended.
  std::string reason;
  bool fits_later = false;
};

bool AnyHasGpus(const std::vector<FreeCapacity>& capacity);
// Returns the bytes that a plan for this device must fit into; INT64_MAX if they are unknown.
int64_t MemoryOf(const v1::WorkerInfo& worker, v1::DeviceType device);
// Returns how many ranks of this size fit in the host's memory beside its running jobs.
int64_t RanksThatFit(const FreeCapacity& available, int64_t rank_bytes);

// Places as many of the demanded ranks as fit, on as few hosts as possible. Returns nothing if that
// is fewer than `min_ranks`.
std::vector<RankPlacement> PlaceRanks(const Demand& demand,
                                      const std::vector<FreeCapacity>& capacity);
// Does what PlaceRanks does, and also explains a refusal, which takes much longer.
Placement Place(const Demand& demand, const std::vector<FreeCapacity>& capacity);
// Places one rank on each of these GPUs, in their order. Returns nothing unless all are usable.
std::vector<RankPlacement> PlaceRanksOn(const google::protobuf::RepeatedPtrField<std::string>& gpus,
                                        const Demand& demand,
                                        const std::vector<FreeCapacity>& capacity);

// Subtracts the ranks' slots and GPUs from `capacity`. With the job's `estimate`, it also subtracts
// the host memory of ranks on the CPU.
void Occupy(const std::vector<RankPlacement>& ranks, const v1::Estimate* estimate,
            std::vector<FreeCapacity>& capacity);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SCHEDULING_PLACEMENT_H_
