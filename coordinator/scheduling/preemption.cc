#include "coordinator/scheduling/preemption.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "common/job/timestamps.h"

namespace gradmesh::coordinator {
namespace {

// The queue waits at most this long for processes to exit and free the slots of one job.
constexpr absl::Duration kLongestHandOver = absl::Minutes(1);

bool MustYield(const v1::JobRecord& running, const v1::Job& waiting,
               const std::set<int64_t>& passed_by) {
  const bool has_overtaken = passed_by.contains(running.job().id()) ||
                             std::ranges::count(running.attempt().passed_jobs(), waiting.id()) > 0;
  return running.job().priority() < waiting.priority() ||
         (running.job().priority() == waiting.priority() && has_overtaken);
}

// Returns the shortest prefix of `candidates` that is enough, less those that it does not need.
std::set<int64_t> FewestOf(const std::vector<int64_t>& candidates,
                           absl::FunctionRef<bool(const std::set<int64_t>&)> are_enough) {
  const auto first = [&](int64_t count) {
    return std::set(candidates.begin(), candidates.begin() + count);
  };
  if (candidates.empty() || !are_enough(first(std::ssize(candidates)))) return {};
  const auto counts = std::views::iota(1, static_cast<int>(candidates.size()) + 1);
  const int count =
      *std::ranges::partition_point(counts, [&](int n) { return !are_enough(first(n)); });
  std::set<int64_t> chosen = first(count);
  for (int i = count - 2; i >= 0; --i) {
    chosen.erase(candidates[i]);
    if (!are_enough(chosen)) chosen.insert(candidates[i]);
  }
  return chosen;
}

}  // namespace

Preemption ChoosePreemption(const v1::Job& waiting, const std::set<int64_t>& passed_by,
                            const Demand& demand, const SlotLedger& ledger,
                            const std::vector<FreeCapacity>& capacity, absl::Time now,
                            absl::Time& freeing_since) {
  const auto& running = ledger.running();
  std::vector<int64_t> candidates;
  // This upper bound on what could be freed is cheap, and on a full cluster it usually decides.
  int64_t within_reach = 0;
  const bool on_gpus = demand.device == v1::CUDA;
  for (const FreeCapacity& each : capacity) {
    within_reach += on_gpus ? each.worker->gpus_size() : each.worker->slots();
  }
  for (const auto& [id, other] : running) {
    if (!other->attempt().stop_reason().empty()) continue;
    if (MustYield(*other, waiting, passed_by)) {
      candidates.push_back(id);
    } else {
      within_reach -= on_gpus ? other->attempt().gpus_size() : other->attempt().workers_size();
    }
  }
  if (within_reach < demand.min_ranks) {
    freeing_since = absl::InfiniteFuture();
    return {};
  }

  // Processes that should have exited long ago may never do so. A job that is saving is only slow.
  const bool expects_exits = now - freeing_since < kLongestHandOver;
  const auto without = [&](const std::set<int64_t>& victims) {
    return ledger.Capacity([&](int64_t id) {
      if (!running.contains(id)) return !expects_exits;
      return !victims.contains(id) && running.at(id)->attempt().stop_reason().empty();
    });
  };
  const auto are_enough = [&](const std::set<int64_t>& victims) {
    return !PlaceRanks(demand, without(victims)).empty();
  };
  if (are_enough({})) {
    freeing_since = std::min(freeing_since, now);
    return {.is_under_way = expects_exits};
  }
  if (expects_exits) freeing_since = absl::InfiniteFuture();

  std::ranges::sort(candidates, {}, [&](int64_t id) {
    const v1::JobRecord& other = *running.at(id);
    return std::tuple(other.job().priority(), now - FromTimestamp(other.attempt().start_time()),
                      -id);
  });
  Preemption preemption = {.victims = FewestOf(candidates, are_enough)};
  if (!preemption.victims.empty()) preemption.capacity = without(preemption.victims);
  return preemption;
}

}  // namespace gradmesh::coordinator
