#include "coordinator/scheduling/allocation.h"

#include <algorithm>
#include <map>

#include "common/compiler/mesh/layout.h"

namespace gradmesh::coordinator {
namespace {

// Returns the job's last plan if it still fits, or else the planner's answer if that is known.
std::optional<absl::StatusOr<CostedPlan>> PlanFor(const v1::JobRecord& record,
                                                  const std::vector<RankPlacement>& ranks,
                                                  PlanCache& plans) {
  const v1::Job& job = record.job();
  const int count = static_cast<int>(ranks.size());
  const Hardware hardware = HardwareOf(ranks);
  if (RankCount(job.plan().mesh()) == count) {
    CostedPlan last = {job.plan(), job.estimate()};
    if (Adapt(SizedTo(job.spec(), count), hardware, last)) return last;
  }
  const absl::StatusOr<CostedPlan>* known = plans.FindOrRequest(
      job.id(), {count, hardware.threads_per_rank, hardware.host_bytes, hardware.gpu_bytes});
  if (known == nullptr) return std::nullopt;
  return *known;
}

bool FitsBesideOthers(const std::vector<RankPlacement>& ranks, int64_t rank_bytes,
                      const std::vector<FreeCapacity>& capacity) {
  std::map<std::string_view, int> ranks_on;
  for (const RankPlacement& rank : ranks) ++ranks_on[rank.worker->host()];
  return std::ranges::all_of(capacity, [&](const FreeCapacity& available) {
    const auto found = ranks_on.find(available.worker->host());
    return found == ranks_on.end() || found->second <= RanksThatFit(available, rank_bytes);
  });
}

bool HasSuspectWorker(const std::vector<RankPlacement>& ranks,
                      const std::vector<FreeCapacity>& capacity) {
  return std::ranges::any_of(capacity, [&](const FreeCapacity& available) {
    return available.is_suspect &&
           std::ranges::count(ranks, available.worker, &RankPlacement::worker) > 0;
  });
}

}  // namespace

Demand DemandOf(const v1::JobRecord& record, bool cluster_has_gpus) {
  const v1::JobSpec& spec = record.job().spec();
  const v1::ResourceSpec& resources = spec.resources();
  const int group = spec.layout().has_mesh() ? spec.layout().mesh().model() : 1;
  const int fewest = resources.has_min_ranks() ? resources.min_ranks() : resources.ranks();
  const bool wants_gpus = resources.device() == "auto"
                              ? cluster_has_gpus || resources.has_gpu_model()
                              : resources.device() == "cuda";
  const v1::DeviceType device = record.job().has_plan() ? record.job().plan().device()
                                : wants_gpus            ? v1::CUDA
                                                        : v1::CPU;
  return {.ranks = resources.ranks(),
          .min_ranks = static_cast<int>(CeilDiv(fewest, group) * group),
          .group = group,
          .device = device,
          .gpu_model = device == v1::CUDA ? resources.gpu_model() : ""};
}

Hardware HardwareOf(const std::vector<RankPlacement>& ranks) {
  Hardware hardware = {.threads_per_rank = INT_MAX,
                       .host_bytes = INT64_MAX,
                       .gpu_bytes = ranks[0].gpu ? INT64_MAX : 0};
  std::map<std::string_view, int> ranks_on;
  for (const auto& [worker, gpu] : ranks) {
    hardware.threads_per_rank = std::min(hardware.threads_per_rank, worker->threads_per_slot());
    hardware.host_bytes =
        std::min(hardware.host_bytes, worker->memory_bytes() / ++ranks_on[worker->host()]);
    if (gpu != nullptr) hardware.gpu_bytes = std::min(hardware.gpu_bytes, gpu->memory_bytes());
  }
  return hardware;
}

std::vector<RankPlacement> PlacePreferringLastGpus(const v1::JobRecord& record,
                                                   const Demand& demand,
                                                   const std::vector<FreeCapacity>& capacity) {
  std::vector<RankPlacement> ranks = PlaceRanks(demand, capacity);
  if (ranks.empty() || std::ssize(ranks) != record.last_gpus_size()) return ranks;
  std::vector<RankPlacement> last = PlaceRanksOn(record.last_gpus(), demand, capacity);
  // A job must be able to leave a worker on which it keeps failing.
  if (last.empty() || (HasSuspectWorker(last, capacity) && !HasSuspectWorker(ranks, capacity))) {
    return ranks;
  }
  return last;
}

bool AreLastGpus(const v1::JobRecord& record, const std::vector<RankPlacement>& ranks) {
  return std::ranges::equal(ranks, record.last_gpus(),
                            [](const RankPlacement& rank, const std::string& id) {
                              return rank.gpu != nullptr && rank.gpu->uuid() == id;
                            });
}

std::optional<absl::StatusOr<Allocation>> FindAllocation(const v1::JobRecord& record,
                                                         const std::vector<FreeCapacity>& capacity,
                                                         PlanCache& plans, Demand& demand) {
  absl::Status first_refusal;
  for (std::vector<RankPlacement> ranks;
       !(ranks = PlacePreferringLastGpus(record, demand, capacity)).empty();) {
    std::optional<absl::StatusOr<CostedPlan>> answer = PlanFor(record, ranks, plans);
    if (!answer) return std::nullopt;
    absl::StatusOr<CostedPlan>& costed = *answer;
    if (!costed.ok()) {
      first_refusal.Update(costed.status());
      demand.too_small = INT64_MAX;
      for (const RankPlacement& rank : ranks) {
        demand.too_small = std::min(demand.too_small, MemoryOf(*rank.worker, demand.device));
      }
      continue;
    }
    const int64_t bytes =
        demand.device == v1::CUDA
            ? 0
            : std::ranges::max(costed->estimate.ranks(), {}, &v1::Estimate::Memory::total).total();
    if (bytes <= demand.rank_bytes || FitsBesideOthers(ranks, bytes, capacity)) {
      return Allocation{std::move(ranks), *std::move(costed)};
    }
    demand.rank_bytes = bytes;
  }
  first_refusal.Update(absl::UnavailableError("other jobs hold the memory that this one needs"));
  return first_refusal;
}

}  // namespace gradmesh::coordinator
