// Requests, reports and the states of jobs.

#include "coordinator/state_machine.h"

#include <algorithm>
#include <cmath>

#include "common/base/random.h"
#include "common/job/failure.h"
#include "common/job/state.h"
#include "coordinator/orders.h"

namespace gradmesh::coordinator {
namespace {

constexpr int kEvaluationsKept = 100;
constexpr int kWarningsKept = 50;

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
  *progress.mutable_last_step() = step;
}

}  // namespace

void StateMachine::Admit(v1::JobRecord record, absl::Time now) {
  now_ = now;
  const int64_t id = record.job().id();
  const v1::JobRecord& kept = jobs_[id] = std::move(record);
  if (kept.has_attempt()) {
    running_.try_emplace(id, Running{{kept, /*adopted=*/true, now}});
  } else if (!HasEnded(kept.job()) && kept.job().state() != v1::Job::PAUSED) {
    queued_[id] = {now};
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

absl::Status StateMachine::Report(const v1::WorkerReport& report, absl::Time now) {
  now_ = now;
  const v1::WorkerInfo& info = report.worker();
  GM_RETURN_IF_ERROR(roster_.CheckNewcomer(info));
  const Roster::News news = roster_.Hear(report, now);
  if (news == Roster::News::kOvertaken) return absl::OkStatus();
  if (news == Roster::News::kJoined) {
    effects_.events.push_back(
        {0, absl::StrCat(NameOf(info), " has joined with ", Counted(info.slots(), "slot"))});
  }
  for (const v1::AttemptReport& attempt : report.attempts()) {
    if (!IsCurrent(attempt.attempt())) continue;
    const int64_t id = attempt.attempt().job();
    for (const std::string& warning : running_.at(id).watch.Hear(info.id(), attempt, now)) {
      Warn(id, warning);
    }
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
  for (const auto& [worker_id, what] : roster_.TakeGone(now)) {
    effects_.events.push_back({0, what});
    for (auto& [id, running] : running_) running.watch.NoteLoss(worker_id, what, now);
  }
  for (auto next = running_.begin(); next != running_.end();) {
    auto& [id, running] = *next++;
    Follow(jobs_.at(id), running);
  }
  Schedule();
}

absl::StatusOr<const v1::JobRecord*> StateMachine::Find(int64_t id) const {
  if (const auto found = jobs_.find(id); found != jobs_.end()) return &found->second;
  return absl::NotFoundError(absl::StrCat("there is no job ", id));
}

bool StateMachine::IsCurrent(const v1::AttemptId& attempt) const {
  return running_.contains(attempt.job()) && jobs_.at(attempt.job()).attempts() == attempt.number();
}

std::vector<Vacancy> StateMachine::Vacancies(int64_t except) const {
  std::vector<const v1::JobRecord*> records;
  records.reserve(running_.size());
  for (const auto& [id, running] : running_) records.push_back(&jobs_.at(id));
  return roster_.Vacancies(records, now_, except);
}

uint64_t StateMachine::OrdersRevision(const std::string& worker_id) const {
  uint64_t revision = 0;
  for (const auto& [id, running] : running_) {
    const v1::JobRecord& record = jobs_.at(id);
    if (const auto assignment = AssignmentFor(record, running.watch, worker_id)) {
      revision = DeriveKey(revision,
                           absl::StrCat(id, " ", record.attempts(), " ", assignment->has_daemon(),
                                        assignment->guidance().SerializeAsString()));
    }
  }
  return revision;
}

v1::Orders StateMachine::OrdersFor(const std::string& worker_id) const {
  v1::Orders orders;
  orders.set_revision(OrdersRevision(worker_id));
  for (const auto& [id, running] : running_) {
    if (auto assignment = AssignmentFor(jobs_.at(id), running.watch, worker_id)) {
      *assignment->mutable_task() = TaskOf(jobs_.at(id), options_.cache_directory);
      *orders.add_assignments() = *std::move(assignment);
    }
  }
  return orders;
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
  End(record, v1::Job::FAILED, Describe(record.job().failure()));
}

void StateMachine::End(v1::JobRecord& record, v1::Job::State state, std::string_view reason) {
  record.clear_attempt();
  record.clear_train();
  record.mutable_job()->mutable_end_time()->set_seconds(absl::ToUnixSeconds(now_));
  SetState(record, state, reason);
}

void StateMachine::SetState(v1::JobRecord& record, v1::Job::State state, std::string_view reason) {
  v1::Job& job = *record.mutable_job();
  if (!record.has_attempt()) running_.erase(job.id());
  if (state == v1::Job::QUEUED) {
    queued_.try_emplace(job.id(), Queued{now_});
  } else {
    queued_.erase(job.id());
  }
  if (job.state() == state && job.reason() == reason) return;
  job.set_state(state);
  job.set_reason(Printable(reason));
  effects_.changed_jobs.insert(job.id());
  effects_.events.push_back({job.id(), absl::StrCat(StateName(state), ": ", job.reason())});
}

}  // namespace gradmesh::coordinator
