#include "coordinator/roster.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace gradmesh::coordinator {
namespace {

// Workers report twice a second.
constexpr absl::Duration kSilence = absl::Seconds(2);
constexpr absl::Duration kAfterHangUp = absl::Seconds(1);

// A worker that comes back is trusted after this, doubled for each earlier time within the memory.
constexpr absl::Duration kFirstProbation = absl::Seconds(2);
constexpr absl::Duration kMemory = absl::Hours(1);
constexpr absl::Duration kSetAside = absl::Minutes(10);

}  // namespace

std::string NameOf(const v1::WorkerInfo& worker) {
  return absl::StrCat("worker ", Quoted(worker.name()), " on ", Printable(worker.host()));
}

void Roster::Expect(const v1::WorkerInfo& info, absl::Time now) {
  workers_.try_emplace(info.id(), Worker{info, now});
}

absl::Status Roster::CheckNewcomer(const v1::WorkerInfo& info) const {
  if (workers_.contains(info.id())) return absl::OkStatus();
  for (const auto& [id, other] : workers_) {
    if (other.info.host() != info.host() || other.info.host_id() == info.host_id()) continue;
    return absl::AlreadyExistsError(absl::StrCat(
        NameOf(other.info),
        " is on another host of the same name, and Open MPI needs each to have its own"));
  }
  return absl::OkStatus();
}

Roster::News Roster::Hear(const v1::WorkerReport& report, absl::Time now) {
  const v1::WorkerInfo& info = report.worker();
  if (departed_.contains(info.id())) return News::kOvertaken;
  Worker& worker = workers_[info.id()];
  if (report.sequence() < worker.sequence) return News::kOvertaken;
  const bool has_joined = !std::exchange(worker.has_reported, true);
  if (const auto away = absences_.find(info.name()); has_joined && away != absences_.end()) {
    worker.doubtful_until =
        now + std::min(kSetAside, kFirstProbation * (1 << std::min(away->second.count - 1, 10)));
  }
  worker.info = info;
  worker.last_seen = now;
  worker.sequence = report.sequence();
  worker.is_draining = report.draining();
  worker.has_left = report.leaving();
  worker.has_hung_up = false;
  worker.holdings.clear();
  for (const v1::AttemptReport& attempt : report.attempts()) {
    worker.holdings[{attempt.attempt().job(), attempt.attempt().number()}] = {
        attempt.slots(), {attempt.gpus().begin(), attempt.gpus().end()}};
  }
  return has_joined ? News::kJoined : News::kKnown;
}

void Roster::NoteHangUp(const std::string& id) {
  if (const auto found = workers_.find(id); found != workers_.end()) {
    found->second.has_hung_up = true;
  }
}

void Roster::Postpone(absl::Duration gap) {
  for (auto& [id, worker] : workers_) worker.last_seen += gap;
}

std::map<std::string, std::string> Roster::TakeGone(absl::Time now) {
  std::map<std::string, std::string> gone;
  for (const auto& [id, worker] : workers_) {
    const absl::Duration silence = now - worker.last_seen;
    if (worker.has_left) {
      gone[id] = NameOf(worker.info) + " was stopped";
      departed_[id] = now;
    } else if (worker.has_hung_up && silence > kAfterHangUp) {
      gone[id] = NameOf(worker.info) + " is lost: its connection has closed, as when it is killed";
    } else if (silence > timeout_) {
      gone[id] = absl::StrCat(NameOf(worker.info),
                              " is lost: it is frozen or cut off, and was silent for ",
                              absl::FormatDuration(timeout_));
    } else {
      continue;
    }
    absences_[worker.info.name()] = {absences_[worker.info.name()].count + 1, now};
  }
  for (const auto& [id, what] : gone) workers_.erase(id);
  std::erase_if(departed_, [&](const auto& entry) { return now - entry.second > kMemory; });
  std::erase_if(absences_, [&](const auto& entry) { return now - entry.second.last > kMemory; });
  return gone;
}

bool Roster::Strike(const std::string& id, int64_t job, absl::Time now) {
  const auto found = workers_.find(id);
  if (found == workers_.end()) return false;
  Worker& worker = found->second;
  worker.strikes.insert(job);
  if (worker.strikes.size() >= 2) worker.doubtful_until = now + kSetAside;
  // One job that fails again and again may well fail anywhere.
  if (worker.strikes.size() < 3 || worker.strikes.count(job) == worker.strikes.size()) return false;
  worker.set_aside_until = now + kSetAside;
  return true;
}

void Roster::ClearStrikes(const std::string& id) {
  if (const auto found = workers_.find(id); found != workers_.end()) found->second.strikes.clear();
}

bool Roster::IsDraining(const std::string& id) const {
  const auto found = workers_.find(id);
  return found != workers_.end() && found->second.is_draining;
}

bool Roster::HasReportedSince(const std::string& id, absl::Time time) const {
  const auto found = workers_.find(id);
  return found != workers_.end() && found->second.has_reported && found->second.last_seen >= time;
}

bool Roster::IsSilent(const std::string& id, absl::Time now) const {
  const auto found = workers_.find(id);
  return found == workers_.end() ||
         (found->second.has_reported && now - found->second.last_seen > kSilence);
}

bool Roster::HasProcessesOf(int64_t job, absl::Time now) const {
  return std::ranges::any_of(workers_, [&](const auto& entry) {
    const auto held = entry.second.holdings.lower_bound({job, 0});
    return held != entry.second.holdings.end() && held->first.first == job &&
           !IsSilent(entry.first, now);
  });
}

std::vector<Vacancy> Roster::Vacancies(const std::vector<const v1::JobRecord*>& running,
                                       absl::Time now, int64_t except) const {
  std::map<std::string_view, Holdings> held;
  for (const v1::JobRecord* record : running) {
    const v1::JobRecord::Attempt& attempt = record->attempt();
    for (int rank = 0; rank < attempt.workers_size(); ++rank) {
      Holding& holding = held[attempt.workers(rank).id()][{record->job().id(), record->attempts()}];
      ++holding.slots;
      if (!attempt.gpus().empty()) holding.gpus.push_back(attempt.gpus(rank));
    }
  }
  // Of all workers, since two on one host may offer the same GPU.
  std::set<std::string_view> busy_gpus;
  std::vector<Vacancy> vacancies;
  for (const auto& [id, worker] : workers_) {
    held[id].insert(worker.holdings.begin(), worker.holdings.end());
    int free_slots = worker.info.slots();
    for (const auto& [attempt, holding] : held[id]) {
      if (attempt.first == except) continue;
      free_slots -= holding.slots;
      busy_gpus.insert(holding.gpus.begin(), holding.gpus.end());
    }
    if (!worker.has_reported) continue;
    vacancies.push_back({&worker.info,
                         std::max(0, free_slots),
                         {},
                         WhyUnavailable(worker, now),
                         now < worker.doubtful_until});
  }
  for (Vacancy& vacancy : vacancies) {
    for (const v1::Gpu& gpu : vacancy.worker->gpus()) {
      if (!busy_gpus.contains(gpu.uuid())) vacancy.free_gpus.push_back(&gpu);
    }
  }
  std::ranges::stable_sort(vacancies, {}, [](const Vacancy& v) { return v.worker->name(); });
  return vacancies;
}

std::string Roster::WhyUnavailable(const Worker& worker, absl::Time now) const {
  if (worker.is_draining || worker.has_left) return "is stopping";
  if (worker.has_hung_up || IsSilent(worker.info.id(), now)) return "does not answer";
  return now < worker.set_aside_until ? "is set aside, because jobs keep failing there" : "";
}

}  // namespace gradmesh::coordinator
