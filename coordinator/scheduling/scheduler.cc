#include "coordinator/scheduling/scheduler.h"

#include <algorithm>
#include <climits>

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "coordinator/scheduling/preemption.h"

namespace gradmesh::coordinator {
namespace {

// Time alone changes the free capacity too, as when a worker falls silent.
constexpr absl::Duration kOldestSnapshot = absl::Milliseconds(300);
// Further jobs wait for the next pass, so that requests get the lock in between.
constexpr int kMostStartsAtOnce = 16;
constexpr size_t kMostOvertakenJobs = 100;
// Only a full pass updates the reasons of the jobs that are far back in line.
constexpr absl::Duration kBetweenFullPasses = absl::Seconds(2);
// Slots stay reserved for this long while a job waits for one rewind or plan.
constexpr absl::Duration kLongestReservation = absl::Seconds(2);
// A job that could start with less waits this long for its own last processes to exit.
constexpr absl::Duration kLongestTeardown = absl::Seconds(10);
// Workers often come back together, and that should cost an elastic job only one restart.
constexpr absl::Duration kBeforeGrowing = absl::Seconds(1);

uint64_t FingerprintOf(const std::vector<FreeCapacity>& capacity) {
  uint64_t key = 1;
  for (const FreeCapacity& each : capacity) {
    key = DeriveKey(
        key, absl::StrCat(each.worker->id(), " ", each.free_slots, " ", each.free_gpus.size(), " ",
                          each.used_memory, each.why_unavailable, each.is_suspect));
  }
  return key;
}

}  // namespace

void Scheduler::Enqueue(const v1::JobRecord& record) {
  const v1::Job& job = record.job();
  queued_.try_emplace(job.id(), Queued{&record, {job.id(), job.owner(), job.priority()}, now_});
  if (record.needs_rewind()) to_rewind_.insert(job.id());
}

void Scheduler::Dequeue(int64_t id) {
  queued_.erase(id);
  to_rewind_.erase(id);
  passed_.erase(id);
  plans_.Cancel(id);
}

void Scheduler::MarkReturning(int64_t id) {
  queued_.at(id).ticket.standing = FairShares::Standing::kReturning;
}

bool Scheduler::HasOvertakenAWaitingJob(const v1::JobRecord& record) const {
  const auto is_queued = [&](int64_t id) { return queued_.contains(id); };
  const auto was_passed = [&](int64_t id) {
    return queued_.at(id).passed_by.contains(record.job().id());
  };
  return std::ranges::any_of(record.attempt().passed_jobs(), is_queued) ||
         std::ranges::any_of(passed_, was_passed);
}

void Scheduler::Delay(int64_t id, absl::Duration pause) {
  if (const auto found = queued_.find(id); found != queued_.end()) {
    found->second.not_before = now_ + pause;
    found->second.rewind_since = absl::InfiniteFuture();
  }
}

void Scheduler::Postpone(absl::Duration gap) {
  for (auto& [id, queued] : queued_) queued.not_before += gap;
}

bool Scheduler::Schedule(Actions& actions) {
  if (snapshot_.revision != ledger_.revision() ||
      absl::AbsDuration(now_ - snapshot_.time) > kOldestSnapshot) {
    snapshot_ = {ledger_.revision(), now_, ledger_.Capacity()};
    snapshot_.has_gpus = AnyHasGpus(snapshot_.capacity);
  }
  RequestRewinds(actions);

  std::vector<FairShares::Ticket> tickets;
  tickets.reserve(queued_.size());
  for (const auto& [id, queued] : queued_) tickets.push_back(queued.ticket);
  const bool is_full = absl::AbsDuration(now_ - last_full_pass_) >= kBetweenFullPasses;
  if (is_full) last_full_pass_ = now_;
  Pass pass = {actions};
  ledger_.shares().VisitInOrder(tickets, now_, [&](int64_t id, const FairShares::User& owner) {
    Queued& queued = queued_.at(id);
    if (is_full || !StillWaits(queued, owner, pass)) Consider(queued, owner, pass);
  });

  // A reservation lasts for one pass, so that a job with a higher priority can take its slots.
  for (const auto& [job, slots] : pass.reservations) {
    ledger_.shares().Take(job->owner(), -slots, now_);
    snapshot_.revision = -1;
  }
  if (pass.first.empty() && pass.lent.empty() && pass.reservations.empty() && pass.imminent == 0) {
    GrowElasticJobs(pass);
  }
  return pass.has_more_to_start;
}

void Scheduler::RequestRewinds(Actions& actions) {
  std::erase_if(to_rewind_, [&](int64_t id) { return !queued_.at(id).record->needs_rewind(); });
  for (const int64_t id : to_rewind_) {
    Queued& queued = queued_.at(id);
    if (now_ < queued.not_before) continue;
    queued.rewind_since = std::min(queued.rewind_since, now_);
    actions.Rewind(id);
  }
}

bool Scheduler::StillWaits(const Queued& queued, const FairShares::User& owner,
                           const Pass& pass) const {
  if (!queued.deferred) return false;
  return pass.imminent != 0 ||
         (pass.blocked.size() == kMostOvertakenJobs && pass.kept.contains(&owner) &&
          snapshot_.refusals.contains(*queued.deferred));
}

void Scheduler::Consider(Queued& queued, const FairShares::User& owner, Pass& pass) {
  const v1::JobRecord& record = *queued.record;
  const int64_t id = record.job().id();
  // A job that keeps failing lets others pass.
  if (now_ < queued.not_before) return;
  if (pass.imminent != 0) {
    if (record.job().reason().empty()) {
      Explain(queued, absl::StrCat("waiting behind job ", pass.imminent), pass);
    }
    return;
  }
  if (StepAsideIfSlow(queued, owner, pass)) return;
  if (pass.starts + std::ssize(pass.reservations) >= kMostStartsAtOnce) {
    pass.has_more_to_start = pass.starts > 0;
    pass.imminent = id;
    return;
  }
  if (const absl::Status status = CheckCanEverRun(record); !status.ok()) {
    return pass.actions.Fail(id, status);
  }
  const std::optional<Demand> demand = DemandWithinQuota(queued, owner, pass);
  if (!demand) return;

  Placement scratch;
  const Placement& placement = PlacementOf(*demand, scratch);
  if (placement.fits_later) {
    pass.kept.try_emplace(&owner, demand->min_ranks);
    return WaitForSlots(queued, *demand, placement.reason, pass);
  }
  if (placement.ranks.empty()) {
    // The larger workers that the job had learnt to wait for may be gone.
    queued.too_small = queued.too_few = queued.lent_ranks = 0;
    return Explain(queued, "waiting: " + placement.reason, pass);
  }
  if (!record.has_train()) return Start(record, {placement.ranks}, pass);
  if (AwaitsOwnProcesses(queued, *demand, std::ssize(placement.ranks))) {
    pass.imminent = id;
    return;
  }
  if (record.needs_rewind()) return Reserve(queued, *demand, pass);
  if (auto allocation = TryAllocate(queued, *demand, snapshot_.capacity, pass)) {
    return Start(record, *std::move(allocation), pass);
  }
  if (!queued_.contains(id)) return;
  if (DemandWithin(record, demand->ranks) != *demand) return Consider(queued, owner, pass);
  if (plans_.IsPending(id)) Reserve(queued, *demand, pass);
}

bool Scheduler::StepAsideIfSlow(Queued& queued, const FairShares::User& owner, Pass& pass) {
  const int64_t id = queued.ticket.id;
  const bool rewinds = queued.record->needs_rewind();
  if (now_ - (rewinds ? queued.rewind_since : plans_.PendingSince(id)) < kLongestReservation) {
    return false;
  }
  if (pass.blocked.size() < kMostOvertakenJobs) pass.blocked.push_back(id);
  queued.lent_ranks = queued.reserved_ranks;
  if (queued.lent_ranks > 0) pass.lent[&owner] += queued.lent_ranks;
  Explain(queued,
          rewinds
              ? "waiting for the storage, which is slow to answer, to find the job's checkpoints"
              : "planning how to spread the model over its ranks",
          pass);
  return true;
}

std::optional<Demand> Scheduler::DemandWithinQuota(Queued& queued, const FairShares::User& owner,
                                                   Pass& pass) {
  if (const auto earlier = pass.over_quota.find(&owner); earlier != pass.over_quota.end()) {
    Explain(queued, absl::StrCat("waiting behind job ", earlier->second, " for its owner's quota"),
            pass);
    return std::nullopt;
  }
  int kept = 0;
  for (const auto* by_user : {&pass.kept, &pass.lent}) {
    if (const auto found = by_user->find(&owner); found != by_user->end()) kept += found->second;
  }
  const int room = owner.quota == 0 ? INT_MAX : owner.quota - owner.held - kept;
  Demand demand = DemandWithin(*queued.record, room);
  if (demand.min_ranks <= room) return demand;
  queued.lent_ranks = 0;
  // The owner's later jobs wait too, or else small ones would keep the quota full for ever.
  if (demand.min_ranks <= owner.quota) pass.over_quota[&owner] = queued.ticket.id;
  Explain(queued,
          absl::StrCat("waiting: the job needs ", Counted(demand.min_ranks, "slot"),
                       ", and its owner holds ", owner.held, " of a quota of ", owner.quota,
                       kept == 0 ? "" : absl::StrCat(", with ", kept, " kept for an earlier job")),
          pass);
  return std::nullopt;
}

Demand Scheduler::DemandWithin(const v1::JobRecord& record, int most_ranks) const {
  if (!record.has_train()) return {};
  Demand demand = DemandOf(record, snapshot_.has_gpus);
  if (const auto queued = queued_.find(record.job().id()); queued != queued_.end()) {
    demand.too_small = queued->second.too_small;
    demand.rank_bytes = queued->second.rank_bytes;
    demand.min_ranks = std::max(
        {demand.min_ranks, queued->second.too_few + demand.group, queued->second.lent_ranks});
  }
  demand.ranks =
      std::max(demand.min_ranks, std::min(demand.ranks, most_ranks / demand.group * demand.group));
  return demand;
}

absl::Status Scheduler::CheckCanEverRun(const v1::JobRecord& record) const {
  if (!has_one_worker_ || workers_.empty()) return absl::OkStatus();
  std::vector<FreeCapacity> capacity = ledger_.Capacity();
  for (FreeCapacity& each : capacity) {
    if (const std::string fault = FaultOf(*each.worker); !fault.empty()) {
      // A run that has trained waits for the fault to pass, since nobody may be watching it.
      if (record.job().progress().seconds_per_step() > 0) return absl::OkStatus();
      return absl::UnavailableError("this host " + fault);
    }
    each.why_unavailable.clear();
  }
  if (record.job().check_only()) return absl::OkStatus();
  const Placement placement = Place(DemandOf(record, AnyHasGpus(capacity)), capacity);
  if (!placement.ranks.empty() || placement.fits_later) return absl::OkStatus();
  return BadField("resources.device", "the job cannot run here: ", placement.reason,
                  ". To train on the CPU, set resources.device to cpu");
}

const Placement& Scheduler::PlacementOf(const Demand& demand, Placement& scratch) {
  if (const auto known = snapshot_.refusals.find(demand); known != snapshot_.refusals.end()) {
    return known->second;
  }
  scratch = Place(demand, snapshot_.capacity);
  return scratch.ranks.empty() ? snapshot_.refusals[demand] = scratch : scratch;
}

bool Scheduler::AwaitsOwnProcesses(const Queued& queued, const Demand& demand,
                                   int64_t ranks) const {
  const v1::JobRecord& record = *queued.record;
  const v1::Job& job = record.job();
  if (now_ - queued.since >= kLongestTeardown) return false;
  if (ranks < demand.ranks && workers_.HasProcessesOf(job.id(), now_)) return true;
  if (record.last_gpus().empty()) return false;
  const auto gets_last_gpus = [&](const std::vector<FreeCapacity>& capacity) {
    return AreLastGpus(record, PlacePreferringLastGpus(record, demand, capacity));
  };
  const auto is_another = [&](int64_t id) { return id != job.id() && id != job.resumed_job(); };
  return !gets_last_gpus(snapshot_.capacity) && gets_last_gpus(ledger_.Capacity(is_another));
}

std::optional<Allocation> Scheduler::TryAllocate(Queued& queued, Demand demand,
                                                 const std::vector<FreeCapacity>& capacity,
                                                 Pass& pass) {
  const v1::JobRecord& record = *queued.record;
  const uint64_t fingerprint = FingerprintOf(capacity) + demand.ranks;
  if (queued.refused_capacity == fingerprint) return std::nullopt;
  const Demand asked = demand;
  std::optional<absl::StatusOr<Allocation>> found =
      FindAllocation(record, capacity, plans_, demand);
  if (!found) return std::nullopt;
  if (found->ok()) return **std::move(found);
  // An elastic job that does not fit on all the ranks that it has lent may still fit on fewer.
  queued.lent_ranks = 0;
  if (DemandWithin(record, asked.ranks).min_ranks < asked.min_ranks) return std::nullopt;

  const int ranks = static_cast<int>(PlaceRanks(asked, capacity).size());
  const bool is_full_size = ranks == record.job().spec().resources().ranks();
  // Workers that are too small for a few ranks of an elastic job may do for more ranks.
  const bool needs_more = !is_full_size && demand.too_small != asked.too_small;
  if (needs_more) {
    demand = asked;
    demand.ranks = demand.min_ranks = ranks + demand.group;
  }
  if (Place(demand, capacity).fits_later) {
    queued.too_small = demand.too_small;
    queued.rank_bytes = demand.rank_bytes;
    if (needs_more) queued.too_few = ranks;
  } else if (is_full_size && !record.job().has_plan()) {
    pass.actions.Fail(record.job().id(), found->status());
  } else {
    queued.refused_capacity = fingerprint;
    Explain(queued,
            absl::StrCat("waiting for more workers: ", Printable(found->status().message())), pass);
  }
  return std::nullopt;
}

void Scheduler::Start(const v1::JobRecord& record, Allocation allocation, Pass& pass) {
  // The snapshot's refusals stay true, because the capacity only shrinks.
  Occupy(allocation.ranks, record.has_train() ? &allocation.costed.estimate : nullptr,
         snapshot_.capacity);
  ++pass.starts;
  for (const auto& [reserved, slots] : pass.reservations) {
    queued_.at(reserved->id()).passed_by.insert(record.job().id());
    passed_.insert(reserved->id());
  }
  plans_.DropPlans(record.job().id());
  pass.actions.Start(record.job().id(), std::move(allocation), pass.blocked);
}

void Scheduler::Reserve(Queued& queued, const Demand& demand, Pass& pass) {
  const v1::JobRecord& record = *queued.record;
  const std::vector<RankPlacement> ranks =
      PlacePreferringLastGpus(record, demand, snapshot_.capacity);
  Occupy(ranks, /*estimate=*/nullptr, snapshot_.capacity);
  // The slots count towards the owner's quota and fair share, as if the job had started.
  const int slots = static_cast<int>(ranks.size());
  ledger_.shares().Take(record.job().owner(), slots, now_);
  pass.reservations.emplace_back(&record.job(), slots);
  queued.reserved_ranks = slots;
}

void Scheduler::WaitForSlots(Queued& queued, const Demand& demand, std::string_view need,
                             Pass& pass) {
  const int64_t id = queued.ticket.id;
  if (pass.blocked.size() < kMostOvertakenJobs) pass.blocked.push_back(id);
  // A job that became first in line behind a reservation would take that reservation's slots.
  const auto [first, is_new] = pass.first.try_emplace(
      demand.device, pass.reservations.empty() ? id : pass.reservations[0].first->id());
  if (first->second != id) {
    queued.deferred = demand;
    queued.lent_ranks = 0;
    return Explain(queued, absl::StrCat("waiting behind job ", first->second, ": ", need), pass);
  }

  queued.ticket.standing = std::max(queued.ticket.standing, FairShares::Standing::kReserved);
  if (!snapshot_.makes_room.contains(id)) {
    const std::optional<bool> makes_room = MakeRoom(queued, demand, pass);
    if (!queued_.contains(id)) return;
    if (!makes_room) {
      // StepAsideIfSlow limits how long this holds up the queue.
      pass.imminent = id;
      return;
    }
    snapshot_.makes_room[id] = *makes_room;
  }
  if (snapshot_.makes_room[id]) {
    pass.imminent = id;
  } else {
    queued.lent_ranks = 0;
  }
  Explain(queued,
          absl::StrCat(pass.imminent == id
                           ? "waiting for slots that are being freed by stopping processes: "
                           : "waiting, first in line: ",
                       need),
          pass);
}

std::optional<bool> Scheduler::MakeRoom(Queued& queued, const Demand& demand, Pass& pass) {
  const v1::JobRecord& record = *queued.record;
  const v1::Job& job = record.job();
  const Preemption preemption = ChoosePreemption(job, queued.passed_by, demand, ledger_,
                                                 snapshot_.capacity, now_, queued.freeing_since);
  if (preemption.is_under_way) return true;
  // No job is stopped for one that could not train afterwards.
  if (preemption.victims.empty() || job.check_only()) return false;
  if (!record.has_train()) {
    if (!Place(DemandOf(record, snapshot_.has_gpus), snapshot_.capacity).fits_later) return false;
  } else if (record.needs_rewind()) {
    return std::nullopt;
  } else if (!TryAllocate(queued, demand, preemption.capacity, pass)) {
    return plans_.IsPending(job.id()) ? std::nullopt : std::optional(false);
  }
  for (const int64_t id : preemption.victims) {
    const bool has_lower_priority = ledger_.running().at(id)->job().priority() < job.priority();
    pass.actions.Preempt(id, absl::StrCat("preempted by job ", job.id(),
                                          has_lower_priority ? ", which has a higher priority"
                                                             : ", which it had overtaken"));
  }
  queued.freeing_since = now_;
  return true;
}

void Scheduler::GrowElasticJobs(Pass& pass) {
  const auto& running = ledger_.running();
  std::erase_if(growth_, [&](const auto& entry) { return !running.contains(entry.first); });
  // A resize can end the attempt at once, which erases its entry.
  for (auto next = running.begin(); next != running.end();) {
    const v1::JobRecord& record = *(next++)->second;
    if (!record.has_train() || !record.attempt().stop_reason().empty() ||
        record.attempt().workers_size() == record.job().spec().resources().ranks() ||
        pass.over_quota.contains(&ledger_.shares().Of(record.job().owner()))) {
      continue;
    }
    Growth& growth = growth_[record.job().id()];
    if (growth.attempt != record.attempts()) growth = {record.attempts()};
    ConsiderGrowing(record, growth, pass);
  }
}

void Scheduler::ConsiderGrowing(const v1::JobRecord& record, Growth& growth, Pass& pass) {
  const int ranks = record.attempt().workers_size();
  const FairShares::User& owner = ledger_.shares().Of(record.job().owner());
  Demand demand =
      DemandWithin(record, owner.quota == 0 ? INT_MAX : owner.quota - owner.held + ranks);
  std::vector<FreeCapacity> capacity =
      ledger_.Capacity([&](int64_t id) { return id != record.job().id(); });
  std::erase_if(capacity, [](const FreeCapacity& each) { return each.is_suspect; });
  if (demand.ranks <= ranks || std::ssize(PlaceRanks(demand, capacity)) <= ranks) {
    return growth.possible_since.reset();
  }
  if (!growth.possible_since) growth.possible_since = now_;
  if (now_ - *growth.possible_since < kBeforeGrowing) return;
  const uint64_t fingerprint = FingerprintOf(capacity);
  if (growth.refused_capacity == fingerprint) return;
  const auto found = FindAllocation(record, capacity, plans_, demand);
  if (!found) return;
  growth.refused_capacity = fingerprint;
  if (!found->ok() || std::ssize((*found)->ranks) <= ranks) return;
  pass.actions.Resize(record.job().id(),
                      absl::StrCat("growing to ", (*found)->ranks.size(), " ranks"));
}

// These reasons change too often, and for too many jobs, to log more than the first.
void Scheduler::Explain(Queued& queued, std::string_view reason, Pass& pass) {
  if (queued.record->job().reason() == reason) return;
  pass.actions.Explain(queued.ticket.id, reason, !std::exchange(queued.has_logged_reason, true));
}

}  // namespace gradmesh::coordinator
