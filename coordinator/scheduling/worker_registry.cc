#include "coordinator/scheduling/worker_registry.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace gradmesh::coordinator {
namespace {

// Workers report twice a second.
constexpr absl::Duration kSilence = absl::Seconds(2);
constexpr absl::Duration kAfterHangUp = absl::Seconds(1);
constexpr absl::Duration kTimeToReconnect = absl::Seconds(15);

// A worker that comes back is suspect for kFirstProbation, doubled for each earlier absence within
// kAbsenceHistory.
constexpr absl::Duration kFirstProbation = absl::Seconds(2);
constexpr absl::Duration kAbsenceHistory = absl::Hours(1);
constexpr absl::Duration kSetAside = absl::Minutes(10);

auto ResourcesOf(const v1::WorkerInfo& info) {
  return std::tuple(info.slots(), info.memory_bytes(), info.gpus_size(), info.address(),
                    info.metrics_address(), info.storage().token(), FaultOf(info));
}

}  // namespace

std::string NameOf(const v1::WorkerInfo& worker) {
  return absl::StrCat("worker ", Quoted(worker.name()), " on ", Printable(worker.host()));
}

std::string FaultOf(const v1::WorkerInfo& worker) {
  if (!worker.problem().empty()) return "cannot start processes: " + Printable(worker.problem());
  if (worker.storage().error().empty()) return "";
  return Printable(absl::StrCat("cannot use the storage at ", worker.storage().path(), ": ",
                                worker.storage().error()));
}

void WorkerRegistry::Expect(const v1::WorkerInfo& info, absl::Time now) {
  workers_.try_emplace(info.id(), Worker{info, now});
}

absl::Status WorkerRegistry::CheckNewcomer(const v1::WorkerInfo& info) const {
  if (workers_.contains(info.id())) return absl::OkStatus();
  for (const auto& [id, other] : workers_) {
    if (other.info.host() != info.host() || other.info.host_id() == info.host_id()) continue;
    return absl::AlreadyExistsError(absl::StrCat(
        NameOf(other.info),
        " is on another host of the same name, and Open MPI needs each to have its own"));
  }
  return absl::OkStatus();
}

WorkerRegistry::Heartbeat WorkerRegistry::Update(const v1::WorkerReport& report, absl::Time now) {
  const v1::WorkerInfo& info = report.worker();
  if (departed_.contains(info.id())) return Heartbeat::kStale;
  if (!workers_.contains(info.id())) SuspectRestartOf(info, now);
  Worker& worker = workers_[info.id()];
  if (report.sequence() < worker.sequence) return Heartbeat::kStale;
  const bool has_joined = !std::exchange(worker.has_reported, true);
  if (const auto away = absences_.find(info.name()); has_joined && away != absences_.end()) {
    away->second.is_lost = false;
    worker.suspect_until =
        now + std::min(kSetAside, kFirstProbation * (1 << std::min(away->second.count - 1, 10)));
  }
  UsageByAttempt usage;
  for (const v1::AttemptReport& attempt : report.attempts()) {
    usage[{attempt.attempt().job(), attempt.attempt().number()}] = {
        attempt.slots(), {attempt.gpus().begin(), attempt.gpus().end()}};
  }
  const bool is_as_before =
      !has_joined && !worker.has_hung_up && now - worker.last_seen <= kSilence &&
      ResourcesOf(info) == ResourcesOf(worker.info) && usage == worker.usage &&
      report.draining() == worker.is_draining && !report.leaving();
  worker.last_seen = now;
  worker.sequence = report.sequence();
  if (is_as_before) {
    // The GPUs are updated in place, because each FreeCapacity points at them.
    std::ranges::copy(info.gpus(), worker.info.mutable_gpus()->begin());
    worker.info.mutable_storage()->set_free_bytes(info.storage().free_bytes());
    return Heartbeat::kKnown;
  }
  ++revision_;
  worker.info = info;
  worker.is_draining = report.draining();
  worker.has_left = report.leaving();
  worker.has_hung_up = false;
  worker.usage = std::move(usage);
  return has_joined ? Heartbeat::kJoined : Heartbeat::kKnown;
}

void WorkerRegistry::NoteHangUp(const std::string& id) {
  if (const auto found = workers_.find(id); found != workers_.end()) {
    found->second.has_hung_up = true;
    ++revision_;
  }
}

void WorkerRegistry::SetDrained(const std::string& name, bool is_drained) {
  drained_.erase(name);
  if (is_drained) drained_.insert(name);
  ++revision_;
}

void WorkerRegistry::Postpone(absl::Duration gap) {
  for (auto& [id, worker] : workers_) worker.last_seen += gap;
}

std::map<std::string, std::string> WorkerRegistry::TakeGone(absl::Time now) {
  const auto is_heard = [&](const auto& entry) { return now - entry.second.last_seen <= kSilence; };
  if (std::ranges::none_of(workers_, is_heard)) last_heard_none_ = now;
  std::map<std::string, std::string> gone;
  for (const auto& [id, worker] : workers_) {
    const absl::Duration silence = now - worker.last_seen;
    const bool is_silent_alone =
        worker.has_reported && std::min(silence, now - last_heard_none_) > timeout_;
    if (worker.has_left) {
      gone[id] = NameOf(worker.info) + " was stopped";
      departed_[id] = now;
    } else if (worker.has_hung_up && silence > kAfterHangUp) {
      gone[id] = NameOf(worker.info) + " is lost: its connection has closed, as when it is killed";
    } else if (is_silent_alone || silence > std::max(timeout_, kTimeToReconnect)) {
      gone[id] = absl::StrCat(NameOf(worker.info),
                              " is lost: it is frozen or cut off, and was silent for ",
                              absl::FormatDuration(absl::Trunc(silence, absl::Seconds(1))));
    } else {
      continue;
    }
    absences_[worker.info.name()] = {absences_[worker.info.name()].count + 1, now,
                                     !worker.has_left};
    ++revision_;
  }
  for (const auto& [id, what] : gone) workers_.erase(id);
  std::erase_if(departed_, [&](const auto& entry) { return now - entry.second > kAbsenceHistory; });
  std::erase_if(absences_,
                [&](const auto& entry) { return now - entry.second.last > kAbsenceHistory; });
  return gone;
}

bool WorkerRegistry::RecordFailure(const std::string& id, int64_t job, absl::Time now) {
  const auto found = workers_.find(id);
  if (found == workers_.end()) return false;
  Worker& worker = found->second;
  worker.failed_jobs.insert(job);
  ++revision_;
  if (worker.failed_jobs.size() >= 2) worker.suspect_until = now + kSetAside;
  // One job that fails again and again may well fail anywhere.
  if (worker.failed_jobs.size() < 3 || worker.failed_jobs.count(job) == worker.failed_jobs.size()) {
    return false;
  }
  worker.set_aside_until = now + kSetAside;
  return true;
}

void WorkerRegistry::ClearFailures(const std::string& id) {
  if (const auto found = workers_.find(id); found != workers_.end()) {
    found->second.failed_jobs.clear();
  }
}

const v1::WorkerInfo* WorkerRegistry::FindReported(const std::string& id) const {
  const auto found = workers_.find(id);
  return found != workers_.end() && found->second.has_reported ? &found->second.info : nullptr;
}

bool WorkerRegistry::HasWorkerNamed(std::string_view name) const {
  return drained_.contains(std::string(name)) ||
         std::ranges::any_of(workers_,
                             [&](const auto& entry) { return entry.second.info.name() == name; });
}

std::vector<std::string> WorkerRegistry::Lost() const {
  std::vector<std::string> names;
  for (const auto& [name, absences] : absences_) {
    if (absences.is_lost) names.push_back(name);
  }
  return names;
}

bool WorkerRegistry::IsDraining(const std::string& id) const {
  const auto found = workers_.find(id);
  return found != workers_.end() &&
         (found->second.is_draining || drained_.contains(found->second.info.name()));
}

bool WorkerRegistry::HasReportedSince(const std::string& id, absl::Time time) const {
  const auto found = workers_.find(id);
  return found != workers_.end() && found->second.has_reported && found->second.last_seen >= time;
}

bool WorkerRegistry::IsSilent(const std::string& id, absl::Time now) const {
  const auto found = workers_.find(id);
  return found == workers_.end() ||
         (found->second.has_reported && now - found->second.last_seen > kSilence);
}

bool WorkerRegistry::HasProcessesOf(int64_t job, absl::Time now) const {
  return std::ranges::any_of(workers_, [&](const auto& entry) {
    const auto held = entry.second.usage.lower_bound({job, 0});
    return held != entry.second.usage.end() && held->first.first == job &&
           !IsSilent(entry.first, now);
  });
}

std::vector<FreeCapacity> WorkerRegistry::Capacity(const std::vector<const v1::JobRecord*>& running,
                                                   absl::Time now,
                                                   absl::FunctionRef<bool(int64_t)> counts) const {
  absl::flat_hash_set<std::pair<int64_t, int>> current;
  absl::flat_hash_map<std::string_view, int> busy_slots;
  absl::flat_hash_map<std::string_view, int64_t> used_memory;
  // One set covers all workers, since two on one host may offer the same GPU.
  absl::flat_hash_set<std::string_view> busy_gpus;
  for (const v1::JobRecord* record : running) {
    current.emplace(record->job().id(), record->attempts());
    if (!counts(record->job().id())) continue;
    const v1::JobRecord::Attempt& attempt = record->attempt();
    busy_gpus.insert(attempt.gpus().begin(), attempt.gpus().end());
    for (int rank = 0; rank < attempt.workers_size(); ++rank) {
      ++busy_slots[attempt.workers(rank).id()];
      if (record->has_train() && attempt.gpus().empty()) {
        used_memory[attempt.workers(rank).host()] += record->job().estimate().ranks(rank).total();
      }
    }
  }
  std::vector<FreeCapacity> capacity;
  for (const auto& [id, worker] : workers_) {
    int free_slots = worker.info.slots() - busy_slots[id];
    for (const auto& [attempt, held] : worker.usage) {
      if (current.contains(attempt) || !counts(attempt.first)) continue;
      free_slots -= held.slots;
      busy_gpus.insert(held.gpus.begin(), held.gpus.end());
    }
    if (!worker.has_reported) continue;
    capacity.push_back({.worker = &worker.info,
                        .free_slots = std::max(0, free_slots),
                        .why_unavailable = WhyUnavailable(worker, now),
                        .is_suspect = now < worker.suspect_until,
                        .used_memory = used_memory[worker.info.host()]});
  }
  for (FreeCapacity& available : capacity) {
    for (const v1::Gpu& gpu : available.worker->gpus()) {
      if (!busy_gpus.contains(gpu.uuid())) available.free_gpus.push_back(&gpu);
    }
  }
  std::ranges::stable_sort(
      capacity, {}, [](const FreeCapacity& v) -> std::string_view { return v.worker->name(); });
  return capacity;
}

void WorkerRegistry::SuspectRestartOf(const v1::WorkerInfo& newcomer, absl::Time now) {
  for (auto& [id, worker] : workers_) {
    if (worker.has_reported || worker.info.name() != newcomer.name()) continue;
    // Two live workers may share a name, so this one still gets the time to reconnect.
    if (!std::exchange(worker.has_hung_up, true)) worker.last_seen = now + kSilence;
  }
}

std::string WorkerRegistry::WhyUnavailable(const Worker& worker, absl::Time now) const {
  if (worker.is_draining || worker.has_left) return "is stopping";
  if (drained_.contains(worker.info.name())) return "is drained";
  if (worker.has_hung_up || now - worker.last_seen > kSilence) return "does not answer";
  if (std::string fault = FaultOf(worker.info); !fault.empty()) return fault;
  return now < worker.set_aside_until ? "is set aside, because jobs keep failing there" : "";
}

}  // namespace gradmesh::coordinator
