// What becomes of a running attempt: its checkpoints, its end, and the recovery from its failure.

#include <algorithm>

#include "common/base/version.h"
#include "common/job/failure.h"
#include "common/job/timestamps.h"
#include "common/storage/job_files.h"
#include "coordinator/orders.h"
#include "coordinator/state_machine.h"

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kCommitRetry = absl::Seconds(2);
constexpr int kCommitsBeforeModel = 10;
constexpr absl::Duration kLongestBackOff = absl::Minutes(1);

// None after the first failure, which is most often the only one.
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

// The steps of the newest `keep`, and of the first with the best score.
std::set<int64_t> StepsToKeep(const std::vector<v1::Checkpoint>& oldest_first, int keep) {
  std::set<int64_t> steps;
  const v1::Checkpoint* best = nullptr;
  size_t left = oldest_first.size();
  for (const v1::Checkpoint& checkpoint : oldest_first) {
    if (left-- <= keep) steps.insert(checkpoint.step());
    if (checkpoint.has_score() && (!best || checkpoint.score() > best->score())) best = &checkpoint;
  }
  if (best != nullptr) steps.insert(best->step());
  return steps;
}

v1::CheckpointManifest ManifestOf(const v1::JobRecord& record,
                                  const std::vector<const v1::SavedShard*>& shards) {
  v1::CheckpointManifest manifest;
  manifest.set_version(kCheckpointVersion);
  *manifest.mutable_state() = shards[0]->state();
  *manifest.mutable_job() = record.job().spec();
  *manifest.mutable_data() = record.train().data();
  manifest.set_program_fingerprint(record.program_fingerprint());
  *manifest.mutable_plan() = record.train().plan();
  for (const v1::SavedShard* shard : shards) manifest.mutable_files()->MergeFrom(shard->files());
  return manifest;
}

}  // namespace

void StateMachine::Follow(v1::JobRecord& record, Running& running, bool thorough) {
  running.needs_thorough_look |= thorough;
  // Before all else, since even a failed attempt may leave a checkpoint.
  if (SettleDrafts(record, running)) return;
  const std::map<int, v1::Outcome>& successes = running.watch.successes();
  if (std::ssize(successes) < record.attempt().workers_size()) {
    if (!std::exchange(running.needs_thorough_look, false) && !running.watch.is_failing()) return;
    if (const auto verdict = running.watch.Judge(roster_, now_)) return Recover(record, *verdict);
    if (const auto alert = running.watch.TakeAlert(now_)) Warn(record.job().id(), *alert);
    for (const v1::WorkerInfo& worker : record.attempt().workers()) {
      if (roster_.IsDraining(worker.id())) {
        return RequestStop(record, NameOf(worker) + " is being drained or stopped",
                           cause::kDrained);
      }
    }
    const absl::Duration held = now_ - FromTimestamp(record.attempt().start_time());
    if (record.has_train() && IsOutOfTime(record, held)) RequestStop(record, "its time is up");
  } else if (!record.has_train()) {
    const absl::Status status = TakePrepared(record, successes.at(0).prepared());
    if (!status.ok()) Fail(record, status);
  } else if (!successes.at(0).trained().was_stopped()) {
    // The last checkpoint is worth some waiting, but not the model.
    if (running.watch.ReadyDrafts().empty() || running.failed_commits >= kCommitsBeforeModel) {
      effects_.publications.push_back(LatestAttempt(record));
    }
  } else if (running.watch.ReadyDrafts().empty()) {
    const v1::JobRecord::Attempt ended = record.attempt();
    Requeue(record, ended.stop_reason(), ended.stop_cause());
  }
}

bool StateMachine::SettleDrafts(const v1::JobRecord& record, Running& running) {
  const auto drafts = running.watch.ReadyDrafts();
  if (drafts.empty() || now_ < running.next_commit) return false;
  const auto failed_shard = [](const std::vector<const v1::SavedShard*>& shards) {
    const auto found =
        std::ranges::find_if(shards, [](const auto* shard) { return !shard->error().empty(); });
    return found == shards.end() ? nullptr : *found;
  };
  // One that would be removed at once is not worth its commit.
  std::vector<v1::Checkpoint> all(record.job().checkpoints().begin(),
                                  record.job().checkpoints().end());
  for (const auto& [step, shards] : drafts) {
    if (failed_shard(shards) != nullptr) continue;
    all.emplace_back().set_step(step);
    if (shards[0]->state().has_score()) all.back().set_score(shards[0]->state().score());
  }
  const std::set<int64_t> wanted = StepsToKeep(all, record.job().spec().checkpoint().keep());

  for (const auto& [step, shards] : drafts) {
    if (const v1::SavedShard* failed = failed_shard(shards)) {
      Warn(record.job().id(),
           absl::StrCat("rank ", failed->rank(), " could not save the checkpoint of step ", step,
                        "; training goes on, and it will try again: ", failed->error()));
    } else if (wanted.contains(step)) {
      effects_.commits.push_back({LatestAttempt(record), ManifestOf(record, shards)});
      return true;
    }
    effects_.discards.push_back({LatestAttempt(record), step});
    running.watch.Settle(step);
  }
  return false;
}

void StateMachine::Committed(const Effects::Commit& commit,
                             const absl::StatusOr<v1::Checkpoint>& result) {
  if (!IsCurrent(commit.attempt)) return;
  const int64_t id = commit.attempt.job();
  const int64_t step = commit.manifest.state().position().step();
  Running& running = running_.at(id);
  if (!result.ok()) {
    Warn(id, absl::StrCat("cannot commit the checkpoint of step ", step, ": ",
                          result.status().message()));
    if (!absl::IsDataLoss(result.status())) {
      ++running.failed_commits;
      running.next_commit = now_ + kCommitRetry;
      return;
    }
  }
  running.failed_commits = 0;
  if (result.ok()) running.last_commit = now_;
  running.watch.Settle(step);
  effects_.discards.push_back({commit.attempt, step});
  if (!result.ok()) return;

  v1::JobRecord& record = jobs_.at(id);
  for (const v1::WorkerInfo& worker : record.attempt().workers()) roster_.ClearStrikes(worker.id());
  v1::Job& job = *record.mutable_job();
  std::vector<v1::Checkpoint> all(job.checkpoints().begin(), job.checkpoints().end());
  // After a restart, workers tell again of those that were committed just before it.
  if (std::ranges::count(all, step, &v1::Checkpoint::step) > 0) return;
  all.insert(std::ranges::upper_bound(all, step, {}, &v1::Checkpoint::step), *result);
  record.set_failures(0);
  effects_.events.push_back({id, absl::StrCat("committed the checkpoint of step ", step)});
  effects_.changed_jobs.insert(id);
  const std::set<int64_t> wanted = StepsToKeep(all, job.spec().checkpoint().keep());
  job.clear_checkpoints();
  for (const v1::Checkpoint& checkpoint : all) {
    if (wanted.contains(checkpoint.step())) {
      *job.add_checkpoints() = checkpoint;
    } else {
      effects_.removals.push_back(checkpoint.directory());
    }
  }
}

void StateMachine::Published(const v1::AttemptId& attempt, const absl::Status& status) {
  if (!IsCurrent(attempt)) return;
  v1::JobRecord& record = jobs_.at(attempt.job());
  if (!status.ok()) return Recover(record, {ToFailure(Annotate("the model is not saved", status))});
  for (const auto& [rank, outcome] : running_.at(attempt.job()).watch.successes()) {
    *record.mutable_job()->add_ranks() = outcome.trained();
  }
  for (const v1::WorkerInfo& worker : record.attempt().workers()) roster_.ClearStrikes(worker.id());
  End(record, v1::Job::SUCCEEDED,
      record.job().spec().has_apply()
          ? "the model has been applied to all rows"
          : "the model is " + JoinPath(record.job().directory(), job_files::kWeights));
}

void StateMachine::RequestStop(v1::JobRecord& record, const std::string& reason,
                               std::string_view cause) {
  if (!running_.at(record.job().id()).watch.has_trained() || !record.has_train() ||
      record.job().spec().has_apply()) {
    return Requeue(record, reason, cause);
  }
  if (!record.attempt().stop_reason().empty()) return;
  record.mutable_attempt()->set_stop_reason(reason);
  record.mutable_attempt()->set_stop_cause(cause);
  ++attempt_changes_;
  SetState(record, v1::Job::RUNNING, "saving a checkpoint to stop at: " + reason);
}

void StateMachine::Recover(v1::JobRecord& record, const AttemptWatch::Verdict& verdict) {
  v1::Job& job = *record.mutable_job();
  if (verdict.blame == v1::Outcome::JOB) return Fail(record, FromFailure(verdict.failure));
  const std::string& what = verdict.failure.message();
  if (verdict.blame == v1::Outcome::CHECKPOINT && !record.train().checkpoint().empty()) {
    v1::Checkpoint& damaged = *record.add_damaged();
    damaged.set_directory(record.train().checkpoint());
    damaged.set_damage(what);
    return Requeue(record, "its checkpoint is damaged", cause::kDamagedCheckpoint);
  }

  if (!options_.has_one_worker && roster_.Strike(verdict.worker_id, job.id(), now_)) {
    const auto worker =
        std::ranges::find(record.attempt().workers(), verdict.worker_id, &v1::WorkerInfo::id);
    effects_.events.push_back(
        {0, NameOf(*worker) + " is set aside, because jobs keep failing there"});
  }
  const int64_t step = job.progress().last_step().step();
  record.set_failures(step > record.furthest_step() ? 1 : record.failures() + 1);
  record.set_furthest_step(std::max(step, record.furthest_step()));
  if (record.failures() > job.spec().recovery().max_retries()) {
    return Fail(record,
                absl::AbortedError(record.failures() == 1
                                       ? what
                                       : absl::StrCat(what, ". That is failure ", record.failures(),
                                                      " in a row without progress")));
  }
  job.set_restarts(job.restarts() + 1);
  Warn(job.id(),
       absl::StrCat("attempt ", record.attempts(), " has failed, and the job will go on: ", what));
  Requeue(record, "waiting to try again", verdict.cause);
  if (queued_.contains(job.id())) {
    queued_.at(job.id()).not_before = now_ + BackOff(record.failures());
  }
}

void StateMachine::Requeue(v1::JobRecord& record, std::string_view reason, std::string_view cause) {
  v1::Job& job = *record.mutable_job();
  const bool keeps_place =
      !cause.empty() && std::ranges::none_of(record.attempt().passed_jobs(),
                                             [&](int64_t id) { return queued_.contains(id); });
  CloseAttempt(record);
  if (IsOutOfTime(record)) {
    return Fail(record,
                absl::DeadlineExceededError("it has used up resources.max_seconds; with --resume, "
                                            "another job goes on from its checkpoint"));
  }
  if (!cause.empty()) ++(*job.mutable_restarts_by_cause())[cause];
  record.set_needs_rewind(record.has_train());
  if (record.wants_pause()) return SetState(record, v1::Job::PAUSED, "paused on request");
  SetState(record, v1::Job::QUEUED, reason);
  if (keeps_place) queued_.at(job.id()).ticket.standing = FairShares::Standing::kReturning;
}

}  // namespace gradmesh::coordinator
