#include "coordinator/jobs/attempt_launcher.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/text.h"
#include "common/compiler/mesh/layout.h"
#include "common/job/batch_schedule.h"
#include "common/job/state.h"
#include "common/job/timestamps.h"
#include "common/storage/file_system.h"
#include "common/storage/job_files.h"
#include "coordinator/erase.h"

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kRewindRetry = absl::Seconds(2);

// Returns, for example, "training restarted (restart 1) at step 200 of 942".
std::string DescribeStart(const v1::JobRecord& record) {
  const v1::Job& job = record.job();
  const int64_t step = job.progress().last_step().step();
  const std::string verb = job.has_start_time() && record.failures() > 0
                               ? absl::StrCat("restarted (restart ", job.restarts(), ")")
                           : step > 0 ? "resumed"
                                      : "started";
  if (job.spec().has_apply()) return "inference " + verb;
  return absl::StrCat("training ", verb, " at step ", step, " of ", job.progress().total_steps());
}

// Takes the steps after the checkpoint out of the job's progress.
void RewindProgress(const v1::Position& position, v1::JobRecord& record) {
  v1::Progress& progress = *record.mutable_job()->mutable_progress();
  const int64_t step = position.step();
  progress.set_total_steps(
      BatchSchedule(record.job().spec(), record.train().data(), position).last_step());
  const int64_t undone = std::max<int64_t>(0, progress.last_step().step() - step);
  progress.set_useful_seconds(
      std::max(0.0, progress.useful_seconds() - undone * progress.seconds_per_step()));
  if (step > 0 || progress.has_last_step()) progress.mutable_last_step()->set_step(step);
  EraseIf(*progress.mutable_evaluations(),
          [&](const v1::EvalRecord& evaluation) { return evaluation.step() > step; });
}

}  // namespace

void AttemptLauncher::Rewind(int64_t id) {
  // The end of the last attempt must be stored first. Otherwise a coordinator that restarts would
  // adopt that attempt again, although its files are gone.
  if (saves_.IsStored(id) && rewinding_.insert(id).second) {
    effects_.rewinds.push_back(jobs_.Snapshot(id));
  }
}

void AttemptLauncher::Start(int64_t id, Allocation allocation,
                            const std::vector<int64_t>& overtaken) {
  v1::JobRecord& record = jobs_.at(id);
  v1::Job& job = *record.mutable_job();
  record.set_attempts(record.attempts() + 1);
  v1::JobRecord::Attempt& attempt = *record.mutable_attempt();
  job.clear_workers();
  for (const auto& [worker, gpu] : allocation.ranks) {
    *attempt.add_workers() = *worker;
    if (gpu != nullptr) attempt.add_gpus(gpu->uuid());
    job.add_workers(worker->name());
  }
  *attempt.mutable_start_time() = ToTimestamp(now_);
  attempt.mutable_passed_jobs()->Assign(overtaken.begin(), overtaken.end());
  if (!record.has_train()) {
    monitor_.Open(record, /*adopted=*/false);
    return jobs_.SetState(record, v1::Job::PREPARING, "preparing the data");
  }

  *job.mutable_plan() = *record.mutable_train()->mutable_plan() = std::move(allocation.costed.plan);
  *job.mutable_estimate() = std::move(allocation.costed.estimate);
  monitor_.Open(record, /*adopted=*/false);
  WarnAboutDevices(record, allocation.ranks);
  if (!attempt.gpus().empty()) *record.mutable_last_gpus() = attempt.gpus();
  const std::set<std::string> workers(job.workers().begin(), job.workers().end());
  std::string reason = absl::StrCat(DescribeStart(record), " on ", FormatRanks(job.plan()),
                                    workers.size() == 1 ? ", on the worker " : ", on the workers ",
                                    absl::StrJoin(workers, ", "));
  if (!overtaken.empty()) {
    absl::StrAppend(&reason, "; it has overtaken job ", overtaken[0],
                    ", and will be preempted if a job that it has overtaken needs its slots");
  }
  if (!job.has_start_time()) *job.mutable_start_time() = ToTimestamp(now_);
  jobs_.SetState(
      record, v1::Job::RUNNING, reason,
      absl::StrCat("; the ranks' logs are in ", job_files::kAttempts, "/", record.attempts()));
}

void AttemptLauncher::Preempt(int64_t id, const std::string& reason) {
  monitor_.RequestStop(jobs_.at(id), reason, cause::kPreempted);
}

void AttemptLauncher::Resize(int64_t id, const std::string& reason) {
  monitor_.RequestStop(jobs_.at(id), reason, cause::kResized);
}

void AttemptLauncher::Fail(int64_t id, const absl::Status& status) {
  monitor_.FailJob(jobs_.at(id), status);
}

void AttemptLauncher::Explain(int64_t id, std::string_view reason, bool logs) {
  // This reason is not worth a write to the database.
  jobs_.at(id).mutable_job()->set_reason(reason);
  if (logs) jobs_.Log(id, absl::StrCat("queued: ", reason));
}

void AttemptLauncher::Rewound(int64_t id, const absl::StatusOr<RewindResult>& result) {
  rewinding_.erase(id);
  const absl::StatusOr<v1::JobRecord*> unended = jobs_.FindUnended(id);
  if (!unended.ok()) return;
  v1::JobRecord& record = **unended;
  if (absl::IsInvalidArgument(result.status())) return Fail(id, result.status());
  if (!result.ok()) {
    scheduler_.Delay(id, kRewindRetry);
    return jobs_.Warn(id, absl::StrCat("the job cannot start yet, and will try again: ",
                                       result.status().message()));
  }
  record.set_needs_rewind(false);
  jobs_.MarkChanged(id);
  if (result->lacks_data) return jobs_.ClearTraining(record);
  for (const v1::Checkpoint& damaged : result->damaged) {
    jobs_.Warn(id, absl::StrCat("the checkpoint of step ", damaged.step(),
                                " is damaged, so the job goes on from step ",
                                result->position.step(), ": ", damaged.damage()));
  }
  v1::Job& job = *record.mutable_job();
  if (result->directory.empty() && job.resumed_job() != 0) {
    jobs_.Warn(id, absl::StrCat("job ", job.resumed_job(),
                                " has no checkpoint, so this one starts from the beginning"));
  }
  // The rewind has renamed the job's own damaged checkpoints, so their steps may be saved again.
  EraseIf(*record.mutable_damaged(), [&](const v1::Checkpoint& damaged) {
    return damaged.directory().starts_with(JoinPath(job.directory(), ""));
  });
  job.mutable_model_files()->Assign(result->model_files.begin(), result->model_files.end());
  record.mutable_train()->set_checkpoint(result->directory);
  record.mutable_train()->set_first_record(result->records);
  if (!result->weights_digest.empty()) {
    record.mutable_train()->mutable_data()->set_weights_digest(result->weights_digest);
  }
  job.mutable_checkpoints()->Assign(result->checkpoints.begin(), result->checkpoints.end());
  RewindProgress(result->position, record);
}

void AttemptLauncher::WarnAboutDevices(const v1::JobRecord& record,
                                       const std::vector<RankPlacement>& ranks) {
  const v1::Job& job = record.job();
  const auto& [worker, gpu] = ranks[0];
  if (gpu == nullptr) {
    if (job.spec().resources().device() != "auto" || !worker->has_unusable_gpus()) return;
    return jobs_.Warn(
        job.id(), absl::StrCat("training on the CPU of worker ", Quoted(worker->name()), ", since ",
                               worker->why_no_gpus()));
  }
  // One rank alone sums nothing with NCCL.
  const bool has_sums = ranks.size() > 1 || record.last_gpus_size() > 1;
  if (has_sums && !record.last_gpus().empty() && !AreLastGpus(record, ranks)) {
    jobs_.Warn(job.id(), absl::StrCat("the job has moved to other GPUs at step ",
                                      job.progress().last_step().step(),
                                      ", so its sums may round differently from here on"));
  }
}

}  // namespace gradmesh::coordinator
