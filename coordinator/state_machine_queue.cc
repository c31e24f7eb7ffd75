// Whose turn it is, who may pass a job that waits, and who must make room for it.

#include <algorithm>
#include <ranges>

#include "common/base/text.h"
#include "common/job/timestamps.h"
#include "coordinator/state_machine.h"

namespace gradmesh::coordinator {
namespace {

// Time alone changes vacancies too, as when a worker falls silent.
constexpr absl::Duration kOldestSurvey = absl::Milliseconds(300);
// More have to wait a moment, so that requests are answered in between.
constexpr int kMostStartsAtOnce = 16;
constexpr size_t kMostPassedJobs = 100;
// Only these bring the reasons of all jobs up to date.
constexpr absl::Duration kBetweenFullRounds = absl::Seconds(2);
// A job that could start with less waits so long for its own last processes to free their seats.
constexpr absl::Duration kLongestTeardown = absl::Seconds(10);
// The queue stands still for so long while slots are freed for one job.
constexpr absl::Duration kLongestHandOver = absl::Minutes(1);

bool MustYield(const v1::JobRecord& running, const v1::Job& waiting) {
  return running.job().priority() < waiting.priority() ||
         (running.job().priority() == waiting.priority() &&
          std::ranges::count(running.attempt().passed_jobs(), waiting.id()) > 0);
}

// The first of `candidates` that are enough, without those of them that are not needed.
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

void StateMachine::Schedule() {
  const int64_t revision = roster_.revision() + attempt_changes_;
  if (survey_.revision != revision || absl::AbsDuration(now_ - survey_.time) > kOldestSurvey) {
    survey_ = {revision, now_, Vacancies()};
    survey_.has_gpus = AnyHasGpus(survey_.vacancies);
  }
  if (starts_.first != now_) starts_ = {now_, 0};

  std::vector<FairShares::Ticket> tickets;
  tickets.reserve(queued_.size());
  for (const auto& [id, queued] : queued_) {
    if (!queued.deferred && jobs_.at(id).needs_rewind() && now_ >= queued.not_before) {
      effects_.rewinds.push_back(id);
    }
    tickets.push_back(queued.ticket);
  }
  const bool is_full = absl::AbsDuration(now_ - last_full_round_) >= kBetweenFullRounds;
  if (is_full) last_full_round_ = now_;
  Round round;
  shares_.InTurn(tickets, now_, [&](int64_t id, const FairShares::User& owner) {
    if (is_full || !StillWaits(id, owner, round)) Consider(jobs_.at(id), owner, round);
  });
  if (!round.blocked.empty() || round.imminent != 0) return;
  for (auto next = running_.begin(); next != running_.end();) {
    auto& [id, running] = *next++;
    v1::JobRecord& record = jobs_.at(id);
    if (!round.over_quota.contains(&shares_.Of(record.job().owner()))) {
      ConsiderGrowing(record, running);
    }
  }
}

bool StateMachine::StillWaits(int64_t id, const FairShares::User& owner, const Round& round) const {
  const std::optional<Demand>& deferred = queued_.at(id).deferred;
  if (deferred && round.imminent != 0) return true;
  return deferred && round.blocked.size() == kMostPassedJobs && round.kept.contains(&owner) &&
         survey_.refusals.contains(*deferred);
}

void StateMachine::Consider(v1::JobRecord& record, const FairShares::User& owner, Round& round) {
  const int64_t id = record.job().id();
  Queued& queued = queued_.at(id);
  // One that keeps failing lets others pass.
  if (now_ < queued.not_before) return;
  if (round.imminent != 0) {
    if (record.job().reason().empty()) {
      Explain(record, absl::StrCat("waiting behind job ", round.imminent));
    }
    return;
  }
  if (record.needs_rewind() || starts_.second == kMostStartsAtOnce) {
    is_due_ |= !record.needs_rewind();
    round.imminent = id;
    return;
  }
  if (const absl::Status status = CheckCanEverRun(record); !status.ok()) {
    return Fail(record, status);
  }

  const auto kept = round.kept.find(&owner);
  const int reserved = kept == round.kept.end() ? 0 : kept->second;
  const int room = owner.quota == 0 ? INT_MAX : owner.quota - owner.held - reserved;
  const Demand demand = DemandWithin(record, room);
  if (const auto earlier = round.over_quota.find(&owner); earlier != round.over_quota.end()) {
    return Explain(record,
                   absl::StrCat("waiting behind job ", earlier->second, " for its owner's quota"));
  }
  if (demand.min_ranks > room) {
    // Small jobs would keep the quota full for ever.
    if (demand.min_ranks <= owner.quota) round.over_quota[&owner] = id;
    return Explain(
        record,
        absl::StrCat(
            "waiting: it needs ", Counted(demand.min_ranks, "slot"), ", and its owner holds ",
            owner.held, " of a quota of ", owner.quota,
            reserved == 0 ? "" : absl::StrCat(", with ", reserved, " kept for an earlier job")));
  }

  Placement scratch;
  const Placement& placement = PlacementOf(demand, scratch);
  if (placement.fits_later) {
    round.kept.try_emplace(&owner, demand.min_ranks);
    return WaitForSlots(record, demand, placement.reason, round);
  }
  if (placement.seats.empty()) {
    // The workers that it had learnt to wait for may be gone.
    queued.too_small = queued.too_few = 0;
    return Explain(record, "waiting: " + placement.reason);
  }
  std::vector<Seat> seats = placement.seats;
  if (record.has_train()) {
    if (AwaitsOwnSeats(record, demand, std::ssize(seats))) {
      round.imminent = id;
      return;
    }
    std::optional<Seating> seating = TrySeating(record, demand, survey_.vacancies);
    if (!seating) {
      if (queued_.contains(id) && DemandWithin(record, room) != demand) {
        Consider(record, owner, round);
      }
      return;
    }
    *record.mutable_job()->mutable_plan() = *record.mutable_train()->mutable_plan() =
        seating->costed.plan;
    *record.mutable_job()->mutable_estimate() = std::move(seating->costed.estimate);
    seats = std::move(seating->seats);
  }
  Start(record, seats, round.blocked);
  ++starts_.second;
  // What did not fit before does not fit now.
  Occupy(record, survey_.vacancies);
}

Demand StateMachine::DemandWithin(const v1::JobRecord& record, int most_ranks) const {
  if (!record.has_train()) return {};
  Demand demand = DemandOf(record, survey_.has_gpus);
  if (const auto queued = queued_.find(record.job().id()); queued != queued_.end()) {
    demand.too_small = queued->second.too_small;
    demand.rank_bytes = queued->second.rank_bytes;
    demand.min_ranks = std::max(demand.min_ranks, queued->second.too_few + demand.group);
  }
  demand.ranks =
      std::max(demand.min_ranks, std::min(demand.ranks, most_ranks / demand.group * demand.group));
  return demand;
}

bool StateMachine::AwaitsOwnSeats(const v1::JobRecord& record, const Demand& demand,
                                  int64_t ranks) const {
  const v1::Job& job = record.job();
  if (now_ - queued_.at(job.id()).since >= kLongestTeardown) return false;
  if (ranks < demand.ranks && roster_.HasProcessesOf(job.id(), now_)) return true;
  if (record.last_gpus().empty()) return false;
  const auto gets_last_gpus = [&](const std::vector<Vacancy>& vacancies) {
    return AreLastGpus(record, PreferredSeats(record, demand, vacancies));
  };
  const auto is_another = [&](int64_t id) { return id != job.id() && id != job.resumed_job(); };
  return !gets_last_gpus(survey_.vacancies) && gets_last_gpus(Vacancies(is_another));
}

const Placement& StateMachine::PlacementOf(const Demand& demand, Placement& scratch) {
  if (const auto known = survey_.refusals.find(demand); known != survey_.refusals.end()) {
    return known->second;
  }
  scratch = Place(demand, survey_.vacancies);
  return scratch.seats.empty() ? survey_.refusals[demand] = scratch : scratch;
}

void StateMachine::WaitForSlots(v1::JobRecord& record, const Demand& demand, std::string_view need,
                                Round& round) {
  const int64_t id = record.job().id();
  if (round.blocked.size() < kMostPassedJobs) round.blocked.push_back(id);
  const auto [first, is_first] = round.first.try_emplace(demand.device, id);
  if (!is_first) {
    queued_.at(id).deferred = demand;
    return Explain(record, absl::StrCat("waiting behind job ", first->second, ": ", need));
  }

  FairShares::Standing& standing = queued_.at(id).ticket.standing;
  standing = std::max(standing, FairShares::Standing::kReserved);
  if (!survey_.makes_room.contains(id)) survey_.makes_room[id] = MakeRoom(record, demand);
  if (!queued_.contains(id)) return;
  if (survey_.makes_room[id]) round.imminent = id;
  Explain(record, absl::StrCat(round.imminent == id ? "waiting for slots that are being freed: "
                                                    : "waiting, first in line: ",
                               need));
}

bool StateMachine::MakeRoom(v1::JobRecord& record, const Demand& demand) {
  const v1::Job& job = record.job();
  absl::Time& room_since = queued_.at(job.id()).room_since;
  std::vector<int64_t> candidates;
  // A bound on what could be freed, which on a full cluster saves all the rest.
  int64_t within_reach = 0;
  const bool on_gpus = demand.device == v1::CUDA;
  for (const Vacancy& each : survey_.vacancies) {
    within_reach += on_gpus ? each.worker->gpus_size() : each.worker->slots();
  }
  for (const auto& [id, running] : running_) {
    const v1::JobRecord& other = jobs_.at(id);
    if (!other.attempt().stop_reason().empty()) continue;
    if (MustYield(other, job)) {
      candidates.push_back(id);
    } else {
      within_reach -= on_gpus ? other.attempt().gpus_size() : other.attempt().workers_size();
    }
  }
  if (within_reach < demand.min_ranks) {
    room_since = absl::InfiniteFuture();
    return false;
  }

  bool is_patient = true;
  const auto without = [&](const std::set<int64_t>& victims) {
    return Vacancies([&](int64_t id) {
      if (!running_.contains(id)) return !is_patient;
      return !victims.contains(id) && jobs_.at(id).attempt().stop_reason().empty();
    });
  };
  const auto are_enough = [&](const std::set<int64_t>& victims) {
    return !SeatsFor(demand, without(victims)).empty();
  };
  room_since = are_enough({}) ? std::min(room_since, now_) : absl::InfiniteFuture();
  if (room_since <= now_) {
    if (now_ - room_since < kLongestHandOver) return true;
    // Processes that should have ended may never do so. A job that is saving is only slow.
    is_patient = false;
    if (are_enough({})) return false;
  }

  std::ranges::sort(candidates, {}, [&](int64_t id) {
    const v1::JobRecord& other = jobs_.at(id);
    return std::tuple(other.job().priority(), now_ - FromTimestamp(other.attempt().start_time()),
                      -id);
  });
  const std::set<int64_t> victims = FewestOf(candidates, are_enough);
  // Nobody stops for a job that could not train then.
  if (victims.empty() || job.check_only()) return false;
  if (record.has_train()) {
    if (!TrySeating(record, demand, without(victims))) return false;
  } else if (!Place(DemandOf(record, survey_.has_gpus), survey_.vacancies).fits_later) {
    return false;
  }
  for (const int64_t id : victims) {
    RequestStop(jobs_.at(id),
                absl::StrCat("preempted by job ", job.id(),
                             jobs_.at(id).job().priority() < job.priority()
                                 ? ", which has a higher priority"
                                 : ", which it had overtaken"),
                cause::kPreempted);
  }
  room_since = now_;
  return true;
}

// These reasons change too often, and for too many jobs, to be stored.
void StateMachine::Explain(v1::JobRecord& record, std::string_view reason) {
  v1::Job& job = *record.mutable_job();
  if (job.reason() == reason) return;
  job.set_reason(reason);
  if (!std::exchange(queued_.at(job.id()).has_logged_reason, true)) {
    effects_.events.push_back({job.id(), absl::StrCat("queued: ", reason)});
  }
}

}  // namespace gradmesh::coordinator
