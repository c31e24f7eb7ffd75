#include "coordinator/jobs/attempt_monitor.h"

#include <algorithm>

#include "common/job/failure.h"
#include "common/job/state.h"
#include "common/job/timestamps.h"
#include "common/storage/file_system.h"

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kBetweenTimeoutChecks = absl::Milliseconds(200);
// The model is published without its last checkpoint once that many commits have failed.
constexpr int kCommitsBeforeModel = 10;
// A failed attempt keeps its slots at most this long for a folder that does not answer.
constexpr absl::Duration kLongestFolderWait = absl::Seconds(30);
constexpr absl::Duration kOutagePause = absl::Seconds(2);
constexpr absl::Duration kLongestBackOff = absl::Minutes(1);

// There is no pause after the first failure, which is most often the only one.
absl::Duration BackOff(int failures) {
  return failures < 2 ? absl::ZeroDuration()
                      : std::min(kLongestBackOff, absl::Seconds(1 << std::min(failures - 2, 10)));
}

bool IsOutOfTime(const v1::JobRecord& record, absl::Duration in_this_attempt = {}) {
  const v1::ResourceSpec& resources = record.job().spec().resources();
  return resources.has_max_seconds() &&
         record.running_seconds() + absl::ToDoubleSeconds(in_this_attempt) >=
             resources.max_seconds();
}

// Returns how many records the job has up to the end of this report.
int64_t RecordsUpTo(const v1::AttemptReport& report) {
  return report.first_record() + report.records_size();
}

std::string_view WorkOf(const v1::JobRecord& record) {
  if (!record.has_train()) return "preparing the data";
  return record.job().spec().has_apply() ? "inference" : "training";
}

}  // namespace

void AttemptMonitor::Open(const v1::JobRecord& record, bool adopted) {
  const int64_t id = record.job().id();
  assignments_.Add(record, adopted);
  ledger_.Charge(record);
  running_.try_emplace(id, Running{.watch = {record, adopted, now_},
                                   .staged = {record, assignments_.TaskOf(id), now_},
                                   .last_step = now_,
                                   .start_revision = adopted ? 0 : saves_.revision()});
}

bool AttemptMonitor::Report(const std::string& worker_id,
                            std::shared_ptr<const v1::AttemptReport> report) {
  if (!IsCurrent(report->attempt())) return false;
  const int64_t id = report->attempt().job();
  Running& running = running_.at(id);
  for (const std::string& warning : running.watch.Observe(worker_id, *report, now_)) {
    jobs_.Warn(id, warning);
  }
  const bool has_daemons = !report->daemons().empty() && running.watch.RunsOn(0, worker_id);
  if (has_daemons) assignments_.AddDaemons(*report);
  if (!report->records().empty()) running.last_step = now_;
  const bool has_results = StoreRecords(running, {worker_id, std::move(report)});
  return has_results || has_daemons || running.watch.is_failing();
}

v1::ReportReceipt::Entry AttemptMonitor::ReceiptFor(const std::string& worker_id,
                                                    const v1::AttemptReport& report) const {
  v1::ReportReceipt::Entry entry;
  *entry.mutable_attempt() = report.attempt();
  if (!IsCurrent(report.attempt())) {
    // Until the end of the attempt is stored, a restarted coordinator would want these records.
    entry.set_records(assignments_.AreStored(worker_id) ? RecordsUpTo(report)
                                                        : report.first_record());
    return entry;
  }
  const Running& running = running_.at(report.attempt().job());
  entry.set_records(std::max(report.first_record(), running.stored_records));
  // Likewise it would want to hear again of a checkpoint that the database does not list.
  if (saves_.HasStored(running.commit_revision)) {
    entry.set_settled_step(running.staged.resolved_step());
  }
  return entry;
}

void AttemptMonitor::NoteLoss(const std::string& worker_id, const std::string& what) {
  for (const int64_t id : assignments_.JobsOn(worker_id)) {
    running_.at(id).watch.NoteLoss(worker_id, what, now_);
  }
}

void AttemptMonitor::FollowAll() {
  const bool checks_timeouts =
      absl::AbsDuration(now_ - last_timeout_check_) >= kBetweenTimeoutChecks;
  if (checks_timeouts) last_timeout_check_ = now_;
  // Following an attempt can end it, which erases its entry.
  for (auto next = running_.begin(); next != running_.end();) {
    auto& [id, running] = *next++;
    // Commits come first, since even a failed attempt may leave a checkpoint.
    running.staged.CommitNext(jobs_, effects_, now_);
    if (running.watch.has_succeeded()) {
      Conclude(jobs_.at(id), running);
    } else if (checks_timeouts || running.watch.is_failing()) {
      WatchRanks(jobs_.at(id), running);
    }
  }
}

void AttemptMonitor::Postpone(absl::Duration gap) {
  for (auto& [id, running] : running_) {
    running.watch.Postpone(gap);
    running.staged.Postpone(gap);
    running.failed_since += gap;
  }
}

void AttemptMonitor::RequestStop(v1::JobRecord& record, const std::string& reason,
                                 std::string_view cause) {
  const Running& running = running_.at(record.job().id());
  const bool has_steps_to_save = running.watch.has_trained() && !record.job().spec().has_apply();
  // An attempt whose model is being published is about to succeed, and is left to do so.
  if (!record.has_train() || !(has_steps_to_save || running.is_concluding)) {
    return Requeue(record, reason, cause);
  }
  if (!record.attempt().stop_reason().empty()) return;
  record.mutable_attempt()->set_stop_reason(reason);
  record.mutable_attempt()->set_stop_cause(cause);
  assignments_.Update(record);
  ledger_.NoteStopRequest();
  jobs_.SetState(record, v1::Job::RUNNING, "saving a checkpoint before stopping: " + reason);
}

void AttemptMonitor::EndJob(v1::JobRecord& record, v1::Job::State state, std::string_view reason) {
  Close(record);
  jobs_.End(record, state, reason);
}

void AttemptMonitor::FailJob(v1::JobRecord& record, const absl::Status& status) {
  *record.mutable_job()->mutable_failure() = ToFailure(status);
  EndJob(record, v1::Job::FAILED, Describe(record.job().failure()));
}

bool AttemptMonitor::Appended(const Effects::Append& append, const absl::StatusOr<int>& added) {
  const v1::AttemptReport& report = *append.report;
  if (!IsCurrent(report.attempt())) return false;
  const int64_t id = report.attempt().job();
  Running& running = running_.at(id);
  running.is_appending = false;
  bool has_results = false;
  if (added.ok()) {
    running.stored_records = RecordsUpTo(report);
    for (int i = report.records_size() - *added; i < report.records_size(); ++i) {
      jobs_.AddProgress(id, report.records(i));
    }
    has_results = TakeResults(running, append);
  } else if (absl::IsDataLoss(added.status())) {
    // The file has lost earlier lines, and only training those steps again brings them back.
    v1::Outcome outcome;
    outcome.set_blame(v1::Outcome::HOST);
    *outcome.mutable_failure() = ToFailure(added.status());
    running.watch.NoteFailure(outcome, now_);
  } else {
    // The worker sends the records again, with the results that depend on them.
    jobs_.Warn(id, absl::StrCat("metrics and checkpoints have to wait, and training goes on: ",
                                added.status().message()));
  }
  if (auto next = std::exchange(running.next_append, std::nullopt); next && added.ok()) {
    has_results |= StoreRecords(running, *std::move(next));
  }
  return has_results || running.watch.is_failing();
}

void AttemptMonitor::Committed(const Effects::Commit& commit,
                               const absl::StatusOr<v1::Checkpoint>& result) {
  const int64_t id = commit.attempt.job();
  if (!jobs_.records().contains(id)) return;
  v1::JobRecord& record = jobs_.at(id);
  const std::string event = absl::StrCat("committed the checkpoint of step ", commit.step);
  if (!IsCurrent(commit.attempt)) {
    if (!result.ok() || record.attempts() != commit.attempt.number()) return;
    // The next rewind lists this checkpoint, but a job that has ended gets no rewind.
    jobs_.Log(id, event);
    if (HasEnded(record.job()) && AddCommitted(*result, *record.mutable_job(), effects_)) {
      jobs_.MarkChanged(id);
    }
    return;
  }
  Running& running = running_.at(id);
  running.staged.Committed(commit.step, result.status(), effects_, now_);
  if (!result.ok()) {
    return jobs_.Warn(id, absl::StrCat("cannot commit the checkpoint of step ", commit.step, ": ",
                                       result.status().message()));
  }
  ClearWorkerFailures(record);
  if (!AddCommitted(*result, *record.mutable_job(), effects_)) return;
  record.set_failures(0);
  jobs_.Log(id, event);
  running.commit_revision = jobs_.MarkChanged(id);
}

void AttemptMonitor::Compiled(const Effects::Compile& compile, absl::StatusOr<CompiledJob> result) {
  if (!IsCurrent(compile.attempt)) return;
  v1::JobRecord& record = jobs_.at(compile.attempt.job());
  if (!result.ok()) return FailJob(record, result.status());
  v1::Job& job = *record.mutable_job();
  const v1::DataSummary& data = compile.prepared->data();
  job.mutable_layers()->Assign(result->layers.begin(), result->layers.end());
  job.mutable_progress()->set_total_steps(result->total_steps);
  *record.mutable_train()->mutable_data() = data;
  record.set_program_fingerprint(compile.prepared->program_fingerprint());
  jobs_.SetProgram(job.id(), std::move(result->program));
  for (const std::string& warning : result->warnings) jobs_.Warn(job.id(), warning);
  if (result->checked) {
    *job.mutable_plan() = std::move(result->checked->plan);
    *job.mutable_estimate() = std::move(result->checked->estimate);
    return EndJob(record, v1::Job::SUCCEEDED, "checked");
  }
  const std::string split =
      absl::StrCat(" for training and ", FormatCount(data.eval_rows()), " for evaluation");
  Requeue(record, absl::StrCat("prepared ", Counted(data.train_rows(), "row"),
                               job.spec().has_apply() ? "" : split));
}

void AttemptMonitor::Published(const v1::AttemptId& attempt, const absl::Status& status) {
  if (!IsCurrent(attempt)) return;
  v1::JobRecord& record = jobs_.at(attempt.job());
  if (IsOutage(status)) {
    return jobs_.Warn(attempt.job(), absl::StrCat("the model has to wait: ", status.message()));
  }
  if (!status.ok()) return Recover(record, {ToFailure(Annotate("the model is not saved", status))});
  for (const auto& [rank, outcome] : running_.at(attempt.job()).watch.successes()) {
    *record.mutable_job()->add_ranks() = outcome->trained();
  }
  ClearWorkerFailures(record);
  EndJob(record, v1::Job::SUCCEEDED,
         record.job().spec().has_apply()
             ? "the model has been applied to all rows"
             : "the model is " + JoinPath(record.job().directory(), WeightsNameOf(record.job())));
}

bool AttemptMonitor::IsCurrent(const v1::AttemptId& attempt) const {
  return running_.contains(attempt.job()) &&
         jobs_.records().at(attempt.job()).attempts() == attempt.number();
}

bool AttemptMonitor::StoreRecords(Running& running, Effects::Append append) {
  if (append.report->records().empty() || RecordsUpTo(*append.report) <= running.stored_records) {
    return TakeResults(running, append);
  }
  // A report has all unacknowledged records, so a newer one replaces an older one that waits.
  if (std::exchange(running.is_appending, true)) {
    running.next_append = std::move(append);
  } else {
    effects_.appends.push_back(std::move(append));
  }
  return false;
}

bool AttemptMonitor::TakeResults(Running& running, const Effects::Append& append) {
  const v1::AttemptReport& report = *append.report;
  for (const v1::SavedShard& shard : report.saved()) {
    if (running.watch.RunsOn(shard.rank(), append.worker_id)) running.staged.Add(shard);
  }
  for (const v1::Outcome& outcome : report.outcomes()) {
    if (outcome.has_failure() || !running.watch.RunsOn(outcome.rank(), append.worker_id)) continue;
    // The outcome may hold a large Program, so it is shared with the report instead of copied.
    running.watch.NoteSuccess({append.report, &outcome});
  }
  return !report.saved().empty() || !report.outcomes().empty();
}

void AttemptMonitor::WatchRanks(v1::JobRecord& record, Running& running) {
  if (!saves_.HasStored(running.start_revision)) running.watch.NoteNotLaunched(now_);
  if (const auto diagnosis = running.watch.Diagnose(workers_, now_)) {
    // The attempt's last metrics and checkpoints are worth some waiting.
    running.failed_since = std::min(running.failed_since, now_);
    const bool is_writing = running.is_appending || running.staged.is_committing();
    if (is_writing && now_ - running.failed_since < kLongestFolderWait) return;
    return Recover(record, *diagnosis);
  }
  running.failed_since = absl::InfiniteFuture();
  if (const auto alert = running.watch.TakeAlert(now_)) jobs_.Warn(record.job().id(), *alert);
  for (const v1::WorkerInfo& worker : record.attempt().workers()) {
    if (workers_.IsDraining(worker.id())) {
      return RequestStop(record, NameOf(worker) + " is being drained or stopped", cause::kDrained);
    }
  }
  const absl::Duration held = now_ - FromTimestamp(record.attempt().start_time());
  if (record.has_train() && IsOutOfTime(record, held)) {
    RequestStop(record, "the job has reached resources.max_seconds");
  }
}

void AttemptMonitor::Conclude(v1::JobRecord& record, Running& running) {
  if (running.is_concluding || running.staged.is_committing()) return;
  const std::shared_ptr<const v1::Outcome>& first = running.watch.successes().at(0);
  if (!record.has_train()) {
    running.is_concluding = true;
    effects_.compiles.push_back({LatestAttempt(record), {first, &first->prepared()}});
  } else if (!first->trained().was_stopped()) {
    // The last checkpoint is worth some waiting, but not the loss of the model.
    if (running.staged.HasComplete() && running.staged.failures() < kCommitsBeforeModel) return;
    running.is_concluding = true;
    effects_.publications.push_back(LatestAttempt(record));
  } else if (!running.staged.HasComplete()) {
    const v1::JobRecord::Attempt ended = record.attempt();
    Requeue(record, ended.stop_reason(), ended.stop_cause());
  }
}

void AttemptMonitor::Recover(v1::JobRecord& record, const AttemptWatch::Diagnosis& diagnosis) {
  v1::Job& job = *record.mutable_job();
  if (diagnosis.blame == v1::Outcome::JOB) return FailJob(record, FromFailure(diagnosis.failure));
  const std::string& what = diagnosis.failure.message();
  if (diagnosis.blame == v1::Outcome::CHECKPOINT && !record.train().checkpoint().empty()) {
    v1::Checkpoint& damaged = *record.add_damaged();
    damaged.set_directory(record.train().checkpoint());
    damaged.set_damage(what);
    return Requeue(record, "its checkpoint is damaged", cause::kDamagedCheckpoint);
  }

  // An outage says nothing about the job or its workers, so it uses up none of the retries.
  if (diagnosis.blame == v1::Outcome::STORAGE) {
    jobs_.Warn(job.id(), absl::StrCat(WorkOf(record), " waits for the storage: ", what));
    Requeue(record, "waiting for the storage", cause::kStorageOutage);
    return scheduler_.Delay(job.id(), kOutagePause);
  }
  const bool lacks_data = diagnosis.blame == v1::Outcome::PREPARED_DATA;
  if (!has_one_worker_ && !lacks_data &&
      workers_.RecordFailure(diagnosis.worker_id, job.id(), now_)) {
    const auto worker =
        std::ranges::find(record.attempt().workers(), diagnosis.worker_id, &v1::WorkerInfo::id);
    jobs_.Log(0, NameOf(*worker) + " is set aside, because jobs keep failing there");
  }
  const int64_t step = job.progress().last_step().step();
  record.set_failures(step > record.furthest_step() ? 1 : record.failures() + 1);
  record.set_furthest_step(std::max(step, record.furthest_step()));
  if (record.failures() > job.spec().recovery().max_retries()) {
    return FailJob(
        record, absl::AbortedError(record.failures() == 1
                                       ? what
                                       : absl::StrCat(what, ". That is failure ", record.failures(),
                                                      " in a row without progress")));
  }
  job.set_restarts(job.restarts() + 1);
  jobs_.Warn(job.id(), absl::StrCat(WorkOf(record), " has failed, and will be restarted (restart ",
                                    job.restarts(), "): ", what));
  Requeue(record, "waiting to try again", lacks_data ? cause::kDamagedData : diagnosis.cause);
  if (lacks_data) {
    record.set_needs_rewind(false);
    jobs_.ClearTraining(record);
  }
  scheduler_.Delay(job.id(), BackOff(record.failures()));
}

void AttemptMonitor::Requeue(v1::JobRecord& record, std::string_view reason,
                             std::string_view cause) {
  v1::Job& job = *record.mutable_job();
  // A job that had overtaken one that still waits goes back to its ordinary place.
  const bool keeps_place = !cause.empty() && !scheduler_.HasOvertakenAWaitingJob(record);
  Close(record);
  if (IsOutOfTime(record)) {
    return FailJob(record, absl::DeadlineExceededError(
                               "the job has used up resources.max_seconds; with --resume, another "
                               "job goes on from its checkpoint"));
  }
  if (!cause.empty()) ++(*job.mutable_restarts_by_cause())[cause];
  record.set_needs_rewind(record.has_train());
  if (record.wants_pause()) return jobs_.SetState(record, v1::Job::PAUSED, "paused on request");
  jobs_.SetState(record, v1::Job::QUEUED, reason);
  if (keeps_place) scheduler_.MarkReturning(job.id());
}

void AttemptMonitor::Close(v1::JobRecord& record) {
  const v1::Job& job = record.job();
  const auto found = running_.find(job.id());
  if (found == running_.end()) return;
  // This stops the attempt's compile, or the planning for its growth.
  scheduler_.Dequeue(job.id());
  effects_.StopPlanning(job.id());
  effects_.garbage.push_back(std::make_shared<const Running>(std::move(found->second)));
  running_.erase(found);
  assignments_.Remove(record);
  ledger_.Release(record);
  if (job.state() == v1::Job::RUNNING) {
    record.set_running_seconds(
        record.running_seconds() +
        absl::ToDoubleSeconds(now_ - FromTimestamp(record.attempt().start_time())));
  }
  record.clear_attempt();
}

void AttemptMonitor::ClearWorkerFailures(const v1::JobRecord& record) {
  for (const v1::WorkerInfo& worker : record.attempt().workers()) {
    workers_.ClearFailures(worker.id());
  }
}

}  // namespace gradmesh::coordinator
