#include "coordinator/scheduling/placement.h"

#include <algorithm>
#include <functional>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace gradmesh::coordinator {
namespace {

// The places that one host offers to a job's ranks, in order of preference.
using Host = std::vector<RankPlacement>;

bool HasGpus(const FreeCapacity& available) { return !available.worker->gpus().empty(); }

std::vector<Host> HostsOf(const std::vector<FreeCapacity>& capacity, const Demand& demand,
                          absl::FunctionRef<bool(const FreeCapacity&)> is_wanted) {
  std::vector<const FreeCapacity*> usable;
  for (const FreeCapacity& available : capacity) {
    if (available.free_slots > 0 && available.why_unavailable.empty() && is_wanted(available) &&
        MemoryOf(*available.worker, demand.device) > demand.too_small) {
      usable.push_back(&available);
    }
  }
  // A rank on the CPU should not keep a GPU idle.
  std::ranges::stable_sort(
      usable, {}, [](const FreeCapacity* v) { return std::pair(HasGpus(*v), -v->free_slots); });
  std::map<std::string_view, Host> by_name;
  absl::flat_hash_set<std::string_view> offered_gpus;
  for (const FreeCapacity* available : usable) {
    Host& host = by_name[available->worker->host()];
    const int64_t most = std::clamp(RanksThatFit(*available, demand.rank_bytes), std::ssize(host),
                                    std::ssize(host) + available->free_slots);
    if (demand.device == v1::CPU) host.resize(most, {available->worker, nullptr});
    for (const v1::Gpu* gpu : available->free_gpus) {
      if (std::ssize(host) < most && absl::StrContainsIgnoreCase(gpu->model(), demand.gpu_model) &&
          offered_gpus.insert(gpu->uuid()).second) {
        host.push_back({available->worker, gpu});
      }
    }
  }
  std::vector<Host> hosts;
  for (auto& [name, host] : by_name) {
    if (!host.empty()) hosts.push_back(std::move(host));
  }
  return hosts;
}

int RanksWith(const Demand& demand, int64_t places) {
  return static_cast<int>(std::min<int64_t>(places, demand.ranks)) / demand.group * demand.group;
}

// The tightest fit keeps room elsewhere for larger jobs.
std::vector<RankPlacement> OnOneHost(const Demand& demand, std::vector<Host> hosts) {
  if (hosts.empty()) return {};
  Host best = std::ranges::min(hosts, {}, [&](const Host& host) {
    return std::tuple(-RanksWith(demand, std::ssize(host)), !host[0].worker->gpus().empty(),
                      host.size());
  });
  best.resize(RanksWith(demand, std::ssize(best)));
  return best;
}

std::vector<RankPlacement> AcrossHosts(const Demand& demand, std::vector<Host> hosts) {
  std::ranges::stable_sort(hosts, {}, [](const Host& host) {
    return std::pair(!host[0].worker->gpus().empty(), -std::ssize(host));
  });
  int64_t all = 0;
  int64_t in_whole_groups = 0;
  for (const Host& host : hosts) {
    all += std::ssize(host);
    in_whole_groups += RanksWith(demand, std::ssize(host));
  }
  const int ranks = RanksWith(demand, all);
  std::vector<RankPlacement> placed;
  for (const Host& host : hosts) {
    const int64_t usable =
        in_whole_groups >= ranks ? RanksWith(demand, std::ssize(host)) : std::ssize(host);
    placed.insert(placed.end(), host.begin(),
                  host.begin() + std::min(usable, ranks - std::ssize(placed)));
  }
  return placed;
}

// Places as many ranks as fit, even if they are fewer than `min_ranks`.
std::vector<RankPlacement> PlaceMostRanks(const Demand& demand,
                                          const std::vector<FreeCapacity>& capacity,
                                          bool with_suspects) {
  const auto is_wanted = [&](const FreeCapacity& available) {
    return with_suspects || !available.is_suspect;
  };
  std::vector<RankPlacement> together = OnOneHost(demand, HostsOf(capacity, demand, is_wanted));
  if (std::ssize(together) == demand.ranks) return together;
  std::vector<RankPlacement> spread =
      AcrossHosts(demand, HostsOf(capacity, demand, [&](const FreeCapacity& available) {
                    return is_wanted(available) && !available.worker->address().empty();
                  }));
  return spread.size() > together.size() ? std::move(spread) : std::move(together);
}

std::vector<FreeCapacity> WhenIdle(std::vector<FreeCapacity> capacity) {
  for (FreeCapacity& available : capacity) {
    available.free_slots = available.worker->slots();
    available.used_memory = 0;
    available.free_gpus.clear();
    for (const v1::Gpu& gpu : available.worker->gpus()) available.free_gpus.push_back(&gpu);
  }
  return capacity;
}

// Describes the first worker whose slots cannot be used; empty if there is none.
std::string Obstacle(const std::vector<FreeCapacity>& capacity) {
  for (const FreeCapacity& available : capacity) {
    const v1::WorkerInfo& worker = *available.worker;
    const bool is_cut_off =
        worker.address().empty() && std::ranges::any_of(capacity, [&](const FreeCapacity& other) {
          return other.worker->host() != worker.host();
        });
    if (available.why_unavailable.empty() && !is_cut_off) continue;
    return absl::StrCat(
        "; worker ", Quoted(worker.name()), " ",
        available.why_unavailable.empty()
            ? "needs --interface to work with other hosts, since its ranks have only loopback, "
              "over which it reaches the coordinator"
            : available.why_unavailable);
  }
  return "";
}

}  // namespace

bool AnyHasGpus(const std::vector<FreeCapacity>& capacity) {
  return std::ranges::any_of(capacity, HasGpus);
}

int64_t MemoryOf(const v1::WorkerInfo& worker, v1::DeviceType device) {
  const int64_t bytes = device == v1::CUDA && !worker.gpus().empty() ? worker.gpus(0).memory_bytes()
                                                                     : worker.memory_bytes();
  return bytes > 0 ? bytes : INT64_MAX;
}

int64_t RanksThatFit(const FreeCapacity& available, int64_t rank_bytes) {
  // The planner decides whether a job fits on an otherwise empty host.
  if (rank_bytes == 0 || available.used_memory == 0) return INT64_MAX;
  return (MemoryOf(*available.worker, v1::CPU) - available.used_memory) / rank_bytes;
}

std::vector<RankPlacement> PlaceRanks(const Demand& demand,
                                      const std::vector<FreeCapacity>& capacity) {
  for (const bool with_suspects : {false, true}) {
    std::vector<RankPlacement> placed = PlaceMostRanks(demand, capacity, with_suspects);
    if (std::ssize(placed) >= demand.min_ranks) return placed;
  }
  return {};
}

std::vector<RankPlacement> PlaceRanksOn(const google::protobuf::RepeatedPtrField<std::string>& gpus,
                                        const Demand& demand,
                                        const std::vector<FreeCapacity>& capacity) {
  if (demand.device != v1::CUDA) return {};
  absl::flat_hash_map<std::string_view, int> rank_on;
  for (int rank = 0; rank < gpus.size(); ++rank) rank_on[gpus[rank]] = rank;
  const auto is_named = [&](const v1::Gpu* gpu) { return rank_on.contains(gpu->uuid()); };
  std::vector<FreeCapacity> narrowed;
  for (const FreeCapacity& available : capacity) {
    if (std::ranges::none_of(available.free_gpus, is_named)) continue;
    std::erase_if(narrowed.emplace_back(available).free_gpus, std::not_fn(is_named));
  }
  Demand exact = demand;
  exact.ranks = exact.min_ranks = gpus.size();
  std::vector<RankPlacement> placed = PlaceRanks(exact, narrowed);
  std::ranges::sort(placed, {},
                    [&](const RankPlacement& rank) { return rank_on.at(rank.gpu->uuid()); });
  return placed;
}

Placement Place(const Demand& demand, const std::vector<FreeCapacity>& capacity) {
  if (capacity.empty()) return {.reason = "no worker has joined"};
  if (demand.device == v1::CUDA && !AnyHasGpus(capacity)) {
    const v1::WorkerInfo& example = *capacity[0].worker;
    return {.reason = absl::StrCat("the job needs a GPU, and no worker has one; on worker ",
                                   Quoted(example.name()), ", ", example.why_no_gpus())};
  }
  if (std::vector<RankPlacement> placed = PlaceRanks(demand, capacity); !placed.empty()) {
    return {.ranks = std::move(placed)};
  }

  Demand any = demand;
  any.ranks = demand.min_ranks;
  any.group = 1;
  // On a large cluster, the first few workers usually show that the job can fit later.
  int64_t all = 0;
  for (int64_t count = 0; all < any.ranks && count < std::ssize(capacity);) {
    count = std::min(std::ssize(capacity), 8 * (count + 1));
    all = std::ssize(PlaceMostRanks(any, WhenIdle({capacity.begin(), capacity.begin() + count}),
                                    /*with_suspects=*/true));
  }
  std::string needs =
      "the job needs " + Counted(demand.min_ranks, demand.device == v1::CPU ? "slot" : "GPU");
  if (!demand.gpu_model.empty()) {
    absl::StrAppend(&needs, " of the model ", Quoted(demand.gpu_model));
  }
  if (demand.rank_bytes > 0) {
    absl::StrAppend(&needs, " with ", FormatBytes(demand.rank_bytes), " of free memory each");
  } else if (demand.too_small > 0) {
    absl::StrAppend(&needs, " with more memory than ", FormatBytes(demand.too_small));
  }
  if (all < demand.min_ranks) {
    return {.reason = absl::StrCat(needs, ", and the cluster has ", all, Obstacle(capacity))};
  }
  const size_t usable = PlaceMostRanks(any, capacity, /*with_suspects=*/true).size();
  return {.reason = usable == 0 ? absl::StrCat(needs, ", but none is free")
                                : absl::StrCat(needs, ", but only ", usable,
                                               usable == 1 ? " is free" : " are free"),
          .fits_later = true};
}

void Occupy(const std::vector<RankPlacement>& ranks, const v1::Estimate* estimate,
            std::vector<FreeCapacity>& capacity) {
  std::multimap<std::string_view, int> ranks_on;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    ranks_on.emplace(ranks[rank].worker->host(), rank);
  }
  for (FreeCapacity& available : capacity) {
    for (auto [next, end] = ranks_on.equal_range(available.worker->host()); next != end; ++next) {
      const RankPlacement& rank = ranks[next->second];
      if (rank.worker == available.worker) --available.free_slots;
      if (rank.gpu != nullptr) {
        // Two workers on one host may offer the same GPU.
        std::erase_if(available.free_gpus,
                      [&](const v1::Gpu* gpu) { return gpu->uuid() == rank.gpu->uuid(); });
      } else if (estimate != nullptr) {
        available.used_memory += estimate->ranks(next->second).total();
      }
    }
  }
}

}  // namespace gradmesh::coordinator
