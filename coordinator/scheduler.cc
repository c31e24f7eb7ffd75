#include "coordinator/scheduler.h"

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

// The seats that a job could have on one host, in the order in which to take them.
using Host = std::vector<Seat>;

bool HasGpus(const Vacancy& vacancy) { return !vacancy.worker->gpus().empty(); }

std::vector<Host> HostsOf(const std::vector<Vacancy>& vacancies, const Demand& demand,
                          absl::FunctionRef<bool(const Vacancy&)> is_wanted) {
  std::vector<const Vacancy*> usable;
  for (const Vacancy& vacancy : vacancies) {
    if (vacancy.free_slots > 0 && vacancy.why_unavailable.empty() && is_wanted(vacancy) &&
        MemoryOf(*vacancy.worker, demand.device) > demand.too_small) {
      usable.push_back(&vacancy);
    }
  }
  // A rank on the CPU should not keep a GPU idle.
  std::ranges::stable_sort(usable, {},
                           [](const Vacancy* v) { return std::pair(HasGpus(*v), -v->free_slots); });
  std::map<std::string_view, Host> by_name;
  absl::flat_hash_set<std::string_view> offered_gpus;
  for (const Vacancy* vacancy : usable) {
    Host& host = by_name[vacancy->worker->host()];
    const int64_t most = std::clamp(RanksThatFit(*vacancy, demand.rank_bytes), std::ssize(host),
                                    std::ssize(host) + vacancy->free_slots);
    if (demand.device == v1::CPU) host.resize(most, {vacancy->worker, nullptr});
    for (const v1::Gpu* gpu : vacancy->free_gpus) {
      if (std::ssize(host) < most && absl::StrContainsIgnoreCase(gpu->model(), demand.gpu_model) &&
          offered_gpus.insert(gpu->uuid()).second) {
        host.push_back({vacancy->worker, gpu});
      }
    }
  }
  std::vector<Host> hosts;
  for (auto& [name, host] : by_name) {
    if (!host.empty()) hosts.push_back(std::move(host));
  }
  return hosts;
}

int RanksWith(const Demand& demand, int64_t seats) {
  return static_cast<int>(std::min<int64_t>(seats, demand.ranks)) / demand.group * demand.group;
}

// The tightest fit keeps room elsewhere for larger jobs.
std::vector<Seat> OnOneHost(const Demand& demand, std::vector<Host> hosts) {
  if (hosts.empty()) return {};
  Host best = std::ranges::min(hosts, {}, [&](const Host& host) {
    return std::tuple(-RanksWith(demand, std::ssize(host)), !host[0].worker->gpus().empty(),
                      host.size());
  });
  best.resize(RanksWith(demand, std::ssize(best)));
  return best;
}

std::vector<Seat> AcrossHosts(const Demand& demand, std::vector<Host> hosts) {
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
  std::vector<Seat> seats;
  for (const Host& host : hosts) {
    const int64_t usable =
        in_whole_groups >= ranks ? RanksWith(demand, std::ssize(host)) : std::ssize(host);
    seats.insert(seats.end(), host.begin(),
                 host.begin() + std::min(usable, ranks - std::ssize(seats)));
  }
  return seats;
}

// As many as there are, up to the demand.
std::vector<Seat> MostSeats(const Demand& demand, const std::vector<Vacancy>& vacancies,
                            bool with_doubtful) {
  const auto is_wanted = [&](const Vacancy& vacancy) {
    return with_doubtful || !vacancy.is_doubtful;
  };
  std::vector<Seat> together = OnOneHost(demand, HostsOf(vacancies, demand, is_wanted));
  if (std::ssize(together) == demand.ranks) return together;
  std::vector<Seat> spread =
      AcrossHosts(demand, HostsOf(vacancies, demand, [&](const Vacancy& vacancy) {
                    return is_wanted(vacancy) && !vacancy.worker->address().empty();
                  }));
  return spread.size() > together.size() ? std::move(spread) : std::move(together);
}

std::vector<Vacancy> WhenIdle(std::vector<Vacancy> vacancies) {
  for (Vacancy& vacancy : vacancies) {
    vacancy.free_slots = vacancy.worker->slots();
    vacancy.used_memory = 0;
    vacancy.free_gpus.clear();
    for (const v1::Gpu& gpu : vacancy.worker->gpus()) vacancy.free_gpus.push_back(&gpu);
  }
  return vacancies;
}

// Of the first worker that could help, but may not.
std::string Obstacle(const std::vector<Vacancy>& vacancies) {
  for (const Vacancy& vacancy : vacancies) {
    const v1::WorkerInfo& worker = *vacancy.worker;
    const bool is_cut_off =
        worker.address().empty() && std::ranges::any_of(vacancies, [&](const Vacancy& other) {
          return other.worker->host() != worker.host();
        });
    if (vacancy.why_unavailable.empty() && !is_cut_off) continue;
    return absl::StrCat(
        "; worker ", Quoted(worker.name()), " ",
        is_cut_off ? "needs --interface to work with other hosts" : vacancy.why_unavailable);
  }
  return "";
}

}  // namespace

bool AnyHasGpus(const std::vector<Vacancy>& vacancies) {
  return std::ranges::any_of(vacancies, HasGpus);
}

int64_t MemoryOf(const v1::WorkerInfo& worker, v1::DeviceType device) {
  const int64_t bytes = device == v1::CUDA && !worker.gpus().empty() ? worker.gpus(0).memory_bytes()
                                                                     : worker.memory_bytes();
  return bytes > 0 ? bytes : INT64_MAX;
}

int64_t RanksThatFit(const Vacancy& vacancy, int64_t rank_bytes) {
  // What fits a host that has nothing else is the planner's to say.
  if (rank_bytes == 0 || vacancy.used_memory == 0) return INT64_MAX;
  return (MemoryOf(*vacancy.worker, v1::CPU) - vacancy.used_memory) / rank_bytes;
}

std::vector<Seat> SeatsFor(const Demand& demand, const std::vector<Vacancy>& vacancies) {
  for (const bool with_doubtful : {false, true}) {
    std::vector<Seat> seats = MostSeats(demand, vacancies, with_doubtful);
    if (std::ssize(seats) >= demand.min_ranks) return seats;
  }
  return {};
}

std::vector<Seat> SeatsOn(const google::protobuf::RepeatedPtrField<std::string>& gpus,
                          const Demand& demand, const std::vector<Vacancy>& vacancies) {
  if (demand.device != v1::CUDA) return {};
  absl::flat_hash_map<std::string_view, int> rank_on;
  for (int rank = 0; rank < gpus.size(); ++rank) rank_on[gpus[rank]] = rank;
  const auto is_named = [&](const v1::Gpu* gpu) { return rank_on.contains(gpu->uuid()); };
  std::vector<Vacancy> narrowed;
  for (const Vacancy& vacancy : vacancies) {
    if (std::ranges::none_of(vacancy.free_gpus, is_named)) continue;
    std::erase_if(narrowed.emplace_back(vacancy).free_gpus, std::not_fn(is_named));
  }
  Demand exact = demand;
  exact.ranks = exact.min_ranks = gpus.size();
  std::vector<Seat> seats = SeatsFor(exact, narrowed);
  std::ranges::sort(seats, {}, [&](const Seat& seat) { return rank_on.at(seat.gpu->uuid()); });
  return seats;
}

Placement Place(const Demand& demand, const std::vector<Vacancy>& vacancies) {
  if (vacancies.empty()) return {.reason = "no worker has joined"};
  if (demand.device == v1::CUDA && !AnyHasGpus(vacancies)) {
    const v1::WorkerInfo& example = *vacancies[0].worker;
    return {.reason = absl::StrCat("it needs a GPU, and no worker has one; on worker ",
                                   Quoted(example.name()), ", ", example.why_no_gpus())};
  }
  if (std::vector<Seat> seats = SeatsFor(demand, vacancies); !seats.empty()) {
    return {.seats = std::move(seats)};
  }

  Demand any = demand;
  any.ranks = demand.min_ranks;
  any.group = 1;
  // On a large cluster, the first few workers most often settle it.
  int64_t all = 0;
  for (int64_t count = 0; all < any.ranks && count < std::ssize(vacancies);) {
    count = std::min(std::ssize(vacancies), 8 * (count + 1));
    all = std::ssize(MostSeats(any, WhenIdle({vacancies.begin(), vacancies.begin() + count}),
                               /*with_doubtful=*/true));
  }
  std::string needs =
      "it needs " + Counted(demand.min_ranks, demand.device == v1::CPU ? "slot" : "GPU");
  if (!demand.gpu_model.empty()) {
    absl::StrAppend(&needs, " of the model ", Quoted(demand.gpu_model));
  }
  if (demand.rank_bytes > 0) {
    absl::StrAppend(&needs, " with ", FormatBytes(demand.rank_bytes), " of free memory each");
  } else if (demand.too_small > 0) {
    absl::StrAppend(&needs, " with more memory than ", FormatBytes(demand.too_small));
  }
  if (all < demand.min_ranks) {
    return {.reason = absl::StrCat(needs, ", and the cluster has ", all, Obstacle(vacancies))};
  }
  return {.reason = absl::StrCat(needs, ", and can have only ",
                                 MostSeats(any, vacancies, true).size(), " now"),
          .fits_later = true};
}

}  // namespace gradmesh::coordinator
