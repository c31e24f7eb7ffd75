// Requests, reports and the states of jobs.

#include "coordinator/state_machine.h"

#include <algorithm>
#include <cmath>

#include "common/base/random.h"
#include "common/job/failure.h"
#include "common/job/state.h"
#include "common/job/timestamps.h"
#include "common/storage/file_system.h"
#include "coordinator/orders.h"

namespace gradmesh::coordinator {
namespace {

constexpr int kEvaluationsKept = 100;
constexpr int kWarningsKept = 50;
constexpr absl::Duration kBetweenThoroughLooks = absl::Milliseconds(200);

void AddStep(const v1::StepRecord& step, v1::Progress& progress) {
  // Plain means at first, and then moving ones.
  const bool is_first = progress.seconds_per_step() == 0;
  const auto blend = [&](double mean, double newest, int64_t span) {
    return mean + (newest - mean) / std::clamp<int64_t>(step.step(), 1, is_first ? 1 : span);
  };
  const double rows =
      blend(progress.rows_per_second() * progress.seconds_per_step(), step.rows(), 200);
  progress.set_seconds_per_step(blend(progress.seconds_per_step(), step.seconds(), 200));
  progress.set_rows_per_second(rows / std::max(progress.seconds_per_step(), 1e-9));
  if (std::isfinite(step.loss())) progress.set_loss(blend(progress.loss(), step.loss(), 10));
  if (step.has_gradient_norm()) progress.set_gradient_norm(step.gradient_norm());
  if (step.checkpoint_seconds() > 0) {
    progress.set_checkpoint_stall_seconds(step.checkpoint_seconds());
  }
  progress.set_useful_seconds(progress.useful_seconds() + step.seconds() -
                              step.checkpoint_seconds());
  *progress.mutable_last_step() = step;
}

// Only the same owner's count, or else anyone who may read a job could keep it for ever.
bool StartsFrom(const v1::JobRecord& later, const v1::Job& earlier) {
  const v1::Job& job = later.job();
  if (HasEnded(job) || !job.checkpoints().empty() || job.owner() != earlier.owner()) return false;
  const auto is_in_earlier = [&](const std::string& path) {
    return IsInside(path, earlier.directory());
  };
  return std::ranges::any_of(later.earlier_directories(), is_in_earlier) ||
         std::ranges::any_of(job.spec().model().weights(), is_in_earlier);
}

}  // namespace

void StateMachine::Admit(v1::JobRecord record, absl::Time now) {
  now_ = now;
  const int64_t id = record.job().id();
  const v1::JobRecord& kept = jobs_[id] = std::move(record);
  shares_.Of(kept.job().owner()).has_had_a_job |= !HasEnded(kept.job());
  is_due_ = true;
  if (kept.has_attempt()) {
    OpenAttempt(kept, /*adopted=*/true);
  } else if (!HasEnded(kept.job()) && kept.job().state() != v1::Job::PAUSED) {
    Enqueue(kept.job());
  }
  for (const v1::WorkerInfo& info : kept.attempt().workers()) roster_.Expect(info, now);
}

absl::Status StateMachine::Cancel(int64_t id, absl::Time now) {
  now_ = now;
  if (jobs_.contains(id) && jobs_.at(id).job().state() == v1::Job::CANCELLED) {
    return absl::OkStatus();
  }
  GM_ASSIGN_OR_RETURN(v1::JobRecord * record, FindUnended(id));
  End(*record, v1::Job::CANCELLED, "cancelled on request");
  return absl::OkStatus();
}

absl::Status StateMachine::Pause(int64_t id, absl::Time now) {
  now_ = now;
  GM_ASSIGN_OR_RETURN(v1::JobRecord * record, FindUnended(id));
  record->set_wants_pause(true);
  effects_.changed_jobs.insert(id);
  if (record->has_attempt()) {
    RequestStop(*record, "paused on request");
  } else {
    SetState(*record, v1::Job::PAUSED, "paused on request");
  }
  return absl::OkStatus();
}

absl::Status StateMachine::Resume(int64_t id) {
  GM_ASSIGN_OR_RETURN(v1::JobRecord * record, FindUnended(id));
  record->set_wants_pause(false);
  effects_.changed_jobs.insert(id);
  if (record->job().state() == v1::Job::PAUSED) {
    SetState(*record, v1::Job::QUEUED, "resumed on request");
  }
  return absl::OkStatus();
}

absl::Status StateMachine::RequestCheckpoint(int64_t id) {
  GM_ASSIGN_OR_RETURN(v1::JobRecord * record, FindUnended(id));
  if (record->job().state() != v1::Job::RUNNING) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", id, " is ", StateName(record->job().state()), ", not running"));
  }
  record->mutable_attempt()->set_checkpoint_requests(record->attempt().checkpoint_requests() + 1);
  effects_.changed_jobs.insert(id);
  return absl::OkStatus();
}

absl::Status StateMachine::Share(int64_t id,
                                 const google::protobuf::RepeatedPtrField<std::string>& accounts) {
  GM_RETURN_IF_ERROR(Find(id).status());
  *jobs_.at(id).mutable_job()->mutable_shared_with() = accounts;
  effects_.changed_jobs.insert(id);
  return absl::OkStatus();
}

absl::StatusOr<v1::JobRecord> StateMachine::Remove(int64_t id) {
  GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, Find(id));
  if (!HasEnded(record->job())) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", id, " is ", StateName(record->job().state()), "; cancel it first"));
  }
  for (auto later = jobs_.upper_bound(id); later != jobs_.end(); ++later) {
    if (!StartsFrom(later->second, record->job())) continue;
    return absl::FailedPreconditionError(absl::StrCat("job ", later->first, " starts from job ", id,
                                                      ", and has no checkpoint of its own yet"));
  }
  effects_.changed_jobs.erase(id);
  return std::move(jobs_.extract(id).mapped());
}

void StateMachine::SetEntitlement(const v1::Account& account) {
  FairShares::User& user = shares_.Of(account.name());
  user.share = account.share();
  user.quota = account.quota();
  is_due_ = true;
}

absl::Status StateMachine::Report(const v1::WorkerReport& report, absl::Time now) {
  now_ = now;
  const v1::WorkerInfo& info = report.worker();
  GM_RETURN_IF_ERROR(roster_.CheckNewcomer(info));
  const int64_t revision = roster_.revision();
  const Roster::News news = roster_.Hear(report, now);
  is_due_ |= roster_.revision() != revision;
  if (news == Roster::News::kOvertaken) return absl::OkStatus();
  if (news == Roster::News::kJoined) {
    effects_.events.push_back(
        {0, absl::StrCat(NameOf(info), " has joined with ", Counted(info.slots(), "slot"))});
  }
  for (const v1::AttemptReport& attempt : report.attempts()) {
    if (!IsCurrent(attempt.attempt())) continue;
    const int64_t id = attempt.attempt().job();
    Running& running = running_.at(id);
    for (const std::string& warning : running.watch.Hear(info.id(), attempt, now)) {
      Warn(id, warning);
    }
    if (!attempt.records().empty()) running.last_step = now;
    is_due_ |= running.watch.is_failing() || !attempt.outcomes().empty() ||
               !attempt.saved().empty() || !attempt.daemons().empty();
  }
  return absl::OkStatus();
}

void StateMachine::AddProgress(int64_t id, const v1::Record& record) {
  v1::Progress& progress = *jobs_.at(id).mutable_job()->mutable_progress();
  if (record.has_step()) AddStep(record.step(), progress);
  if (!record.has_eval()) return;
  effects_.changed_jobs.insert(id);
  auto& evaluations = *progress.mutable_evaluations();
  *evaluations.Add() = record.eval();
  if (evaluations.size() > kEvaluationsKept) evaluations.erase(evaluations.begin());
}

void StateMachine::Postpone(absl::Duration gap) {
  roster_.Postpone(gap);
  for (auto& [id, queued] : queued_) queued.not_before += gap;
  for (auto& [id, running] : running_) {
    running.watch.Postpone(gap);
    running.next_commit += gap;
  }
}

void StateMachine::Warn(int64_t id, const std::string& warning) {
  auto& warnings = *jobs_.at(id).mutable_job()->mutable_warnings();
  const std::string text = Printable(warning);
  if (std::ranges::find(warnings, text) != warnings.end()) return;
  *warnings.Add() = text;
  if (warnings.size() > kWarningsKept) warnings.erase(warnings.begin());
  effects_.changed_jobs.insert(id);
  effects_.events.push_back({id, "warning: " + text});
}

void StateMachine::Advance(absl::Time now) {
  now_ = now;
  is_due_ = false;
  for (const auto& [worker_id, what] : roster_.TakeGone(now)) {
    effects_.events.push_back({0, what});
    if (!running_on_.contains(worker_id)) continue;
    for (const int64_t id : running_on_.at(worker_id)) {
      running_.at(id).watch.NoteLoss(worker_id, what, now);
    }
  }
  const bool thorough = absl::AbsDuration(now - last_thorough_look_) >= kBetweenThoroughLooks;
  if (thorough) last_thorough_look_ = now;
  for (auto next = running_.begin(); next != running_.end();) {
    auto& [id, running] = *next++;
    Follow(jobs_.at(id), running, thorough);
  }
  Schedule();
}

absl::StatusOr<const v1::JobRecord*> StateMachine::Find(int64_t id) const {
  if (const auto found = jobs_.find(id); found != jobs_.end()) return &found->second;
  return absl::NotFoundError(absl::StrCat("there is no job ", id));
}

v1::Job StateMachine::Describe(int64_t id) const {
  v1::Job job = jobs_.at(id).job();
  if (running_.contains(id)) {
    for (v1::RankActivity& activity : running_.at(id).watch.RecentActivity()) {
      *job.mutable_progress()->add_ranks() = std::move(activity);
    }
    if (const v1::ReadProgress* reading = running_.at(id).watch.reading()) {
      *job.mutable_progress()->mutable_reading() = *reading;
    }
  }
  return job;
}

bool StateMachine::IsCurrent(const v1::AttemptId& attempt) const {
  return running_.contains(attempt.job()) && jobs_.at(attempt.job()).attempts() == attempt.number();
}

std::vector<Vacancy> StateMachine::Vacancies() const {
  return Vacancies([](int64_t) { return true; });
}

std::vector<Vacancy> StateMachine::Vacancies(absl::FunctionRef<bool(int64_t)> counts) const {
  std::vector<const v1::JobRecord*> records;
  records.reserve(running_.size());
  for (const auto& [id, running] : running_) records.push_back(&jobs_.at(id));
  return roster_.Vacancies(records, now_, counts);
}

uint64_t StateMachine::OrdersRevision(const std::string& worker_id) const {
  uint64_t revision = 0;
  if (!running_on_.contains(worker_id)) return revision;
  for (const int64_t id : running_on_.at(worker_id)) {
    const v1::JobRecord& record = jobs_.at(id);
    revision = DeriveKey(
        revision,
        absl::StrCat(id, " ", record.attempts(), " ", running_.at(id).watch.daemon_count(), " ",
                     record.attempt().checkpoint_requests(), " ", record.attempt().stop_reason()));
  }
  return revision;
}

v1::Orders StateMachine::OrdersFor(const std::string& worker_id) const {
  v1::Orders orders;
  orders.set_revision(OrdersRevision(worker_id));
  if (!running_on_.contains(worker_id)) return orders;
  for (const int64_t id : running_on_.at(worker_id)) {
    v1::Assignment& assignment = *orders.add_assignments() =
        AssignmentFor(jobs_.at(id), running_.at(id).watch, worker_id);
    v1::Task& task = *assignment.mutable_task() = TaskOf(jobs_.at(id));
    if (task.has_prepare()) ListDataInUse(*task.mutable_prepare());
  }
  return orders;
}

void StateMachine::ListDataInUse(v1::Task::Prepare& task) const {
  std::set<std::string_view> folders;
  for (const auto& [id, running] : running_) {
    const v1::JobRecord& record = jobs_.at(id);
    if (record.has_train() && record.cache_directory() == task.cache_directory()) {
      folders.insert(record.train().data().directory());
    }
  }
  for (const std::string_view folder : folders) task.add_in_use(folder);
}

absl::StatusOr<v1::JobRecord*> StateMachine::FindUnended(int64_t id) {
  GM_RETURN_IF_ERROR(Find(id).status());
  v1::JobRecord& record = jobs_.at(id);
  if (!HasEnded(record.job())) return &record;
  return absl::FailedPreconditionError(absl::StrCat(
      "job ", id, " has already ", record.job().state() == v1::Job::CANCELLED ? "been " : "",
      StateName(record.job().state())));
}

void StateMachine::Fail(v1::JobRecord& record, const absl::Status& status) {
  *record.mutable_job()->mutable_failure() = ToFailure(status);
  End(record, v1::Job::FAILED, gradmesh::Describe(record.job().failure()));
}

void StateMachine::End(v1::JobRecord& record, v1::Job::State state, std::string_view reason) {
  CloseAttempt(record);
  record.clear_train();
  *record.mutable_job()->mutable_end_time() = ToTimestamp(now_);
  SetState(record, state, reason);
}

void StateMachine::SetState(v1::JobRecord& record, v1::Job::State state, std::string_view reason) {
  v1::Job& job = *record.mutable_job();
  if (state == v1::Job::QUEUED) {
    Enqueue(job);
  } else {
    queued_.erase(job.id());
  }
  if (job.state() == state && job.reason() == reason) return;
  job.set_state(state);
  job.set_reason(Printable(reason));
  effects_.changed_jobs.insert(job.id());
  effects_.events.push_back({job.id(), absl::StrCat(StateName(state), ": ", job.reason())});
}

void StateMachine::Enqueue(const v1::Job& job) {
  queued_.try_emplace(job.id(), Queued{{job.id(), job.owner(), job.priority()}, now_});
}

void StateMachine::OpenAttempt(const v1::JobRecord& record, bool adopted) {
  const v1::Job& job = record.job();
  running_.try_emplace(job.id(), Running{{record, adopted, now_}, now_, now_});
  for (const v1::WorkerInfo& worker : record.attempt().workers()) {
    running_on_[worker.id()].insert(job.id());
  }
  shares_.Take(job.owner(), record.attempt().workers_size(), now_);
  ++attempt_changes_;
}

void StateMachine::CloseAttempt(v1::JobRecord& record) {
  const v1::Job& job = record.job();
  if (running_.erase(job.id()) == 0) return;
  for (const v1::WorkerInfo& worker : record.attempt().workers()) {
    running_on_[worker.id()].erase(job.id());
    if (running_on_[worker.id()].empty()) running_on_.erase(worker.id());
  }
  shares_.Take(job.owner(), -record.attempt().workers_size(), now_);
  ++attempt_changes_;
  if (job.state() == v1::Job::RUNNING) {
    record.set_running_seconds(
        record.running_seconds() +
        absl::ToDoubleSeconds(now_ - FromTimestamp(record.attempt().start_time())));
  }
  record.clear_attempt();
}

}  // namespace gradmesh::coordinator
