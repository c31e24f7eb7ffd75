#include "coordinator/jobs/job_table.h"

#include <algorithm>
#include <cmath>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/state.h"
#include "common/job/timestamps.h"
#include "common/storage/file_system.h"

namespace gradmesh::coordinator {
namespace {

constexpr int kEvaluationsKept = 100;
constexpr int kWarningsKept = 50;

void AddStep(const v1::StepRecord& step, v1::Progress& progress) {
  // Each figure is a plain mean over the first steps, and a moving mean after that.
  const bool is_first = progress.seconds_per_step() == 0;
  const auto blend = [&](double mean, double newest, int64_t span) {
    return mean + (newest - mean) / std::clamp<int64_t>(step.step(), 1, is_first ? 1 : span);
  };
  const double seconds = blend(progress.seconds_per_step(), step.seconds(), 200);
  const auto per_second = [&](double rate, double newest) {
    return blend(rate * progress.seconds_per_step(), newest, 200) / std::max(seconds, 1e-9);
  };
  progress.set_rows_per_second(per_second(progress.rows_per_second(), step.rows()));
  progress.set_tokens_per_second(per_second(progress.tokens_per_second(), step.tokens()));
  progress.set_share_of_peak(per_second(progress.share_of_peak(), step.seconds_at_peak()));
  progress.set_seconds_per_step(seconds);
  if (std::isfinite(step.loss())) progress.set_loss(blend(progress.loss(), step.loss(), 10));
  if (step.has_gradient_norm()) progress.set_gradient_norm(step.gradient_norm());
  if (step.checkpoint_seconds() > 0) {
    progress.set_checkpoint_stall_seconds(step.checkpoint_seconds());
  }
  progress.set_useful_seconds(progress.useful_seconds() + step.seconds() -
                              step.checkpoint_seconds());
  *progress.mutable_last_step() = step;
}

// Returns the paths from which a job reads its first weights or checkpoint.
std::vector<std::string> InputsOf(const v1::JobRecord& record) {
  const auto& weights = record.job().spec().model().weights();
  std::vector<std::string> paths(weights.begin(), weights.end());
  paths.insert(paths.end(), record.earlier_directories().begin(),
               record.earlier_directories().end());
  return paths;
}

// Only the same owner's jobs count, or else anyone who may read a job could keep it for ever.
bool StartsFrom(const std::string& owner, const std::vector<std::string>& inputs,
                const v1::Job& earlier) {
  return owner == earlier.owner() && std::ranges::any_of(inputs, [&](const std::string& path) {
           return IsInside(path, earlier.directory());
         });
}

// Returns the accounts that both lists let in.
JobTable::Accounts CommonAccounts(const JobTable::Accounts& first,
                                  const JobTable::Accounts& second) {
  if (std::ranges::count(first, kEveryone) > 0) return second;
  if (std::ranges::count(second, kEveryone) > 0) return first;
  JobTable::Accounts common;
  for (const std::string& name : first) {
    if (std::ranges::count(second, name) > 0) *common.Add() = name;
  }
  return common;
}

}  // namespace

JobTable::SubmissionHandle JobTable::BeginSubmission(const v1::JobRecord& record) {
  return submissions_.insert(submissions_.end(),
                             {record.job().owner(), record.request_id(), InputsOf(record)});
}

v1::JobRecord& JobTable::Add(v1::JobRecord record) {
  const int64_t id = record.job().id();
  if (record.has_train()) {
    programs_[id] =
        std::make_shared<const v1::Program>(std::move(*record.mutable_train()->mutable_program()));
    record.mutable_train()->clear_program();
  }
  v1::JobRecord& kept = records_[id] = std::move(record);
  const v1::Job& job = kept.job();
  if (!kept.request_id().empty()) requested_[{job.owner(), kept.request_id()}] = id;
  if (HasEnded(job)) return kept;
  ++unended_[job.owner()];
  if (!kept.has_attempt() && job.state() != v1::Job::PAUSED) scheduler_.Enqueue(kept);
  return kept;
}

absl::StatusOr<v1::JobRecord> JobTable::Remove(int64_t id) {
  GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, Find(id));
  const v1::Job& job = record->job();
  if (!HasEnded(job)) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", id, " is ", StateName(job.state()), "; cancel it first"));
  }
  for (auto next = records_.upper_bound(id); next != records_.end(); ++next) {
    const v1::Job& later = next->second.job();
    if (HasEnded(later) || !later.checkpoints().empty()) continue;
    if (!StartsFrom(later.owner(), InputsOf(next->second), job)) continue;
    return absl::FailedPreconditionError(absl::StrCat("job ", later.id(), " starts from job ", id,
                                                      ", and has no checkpoint of its own yet"));
  }
  for (const Submission& submission : submissions_) {
    if (!StartsFrom(submission.owner, submission.inputs, job)) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("a job that is being submitted starts from job ", id));
  }
  if (endings_.contains(id) || !saves_.IsStored(id)) {
    return absl::UnavailableError(absl::StrCat(
        "the coordinator's storage has not taken the last changes to job ", id, " yet; try again"));
  }
  requested_.erase({job.owner(), record->request_id()});
  return std::move(records_.extract(id).mapped());
}

absl::StatusOr<const v1::JobRecord*> JobTable::Find(int64_t id) const {
  if (const auto found = records_.find(id); found != records_.end()) return &found->second;
  return absl::NotFoundError(absl::StrCat("there is no job ", id));
}

absl::StatusOr<v1::JobRecord*> JobTable::FindUnended(int64_t id) {
  GM_RETURN_IF_ERROR(Find(id).status());
  v1::JobRecord& record = records_.at(id);
  if (!HasEnded(record.job())) return &record;
  return absl::FailedPreconditionError(absl::StrCat(
      "job ", id, " has already ", record.job().state() == v1::Job::CANCELLED ? "been " : "",
      StateName(record.job().state())));
}

const v1::JobRecord* JobTable::FindRequested(const std::string& owner,
                                             const std::string& request_id) const {
  const auto found = requested_.find({owner, request_id});
  return found == requested_.end() ? nullptr : &records_.at(found->second);
}

bool JobTable::IsBeingSubmitted(const std::string& owner, const std::string& request_id) const {
  return !request_id.empty() && std::ranges::any_of(submissions_, [&](const Submission& each) {
    return each.owner == owner && each.request_id == request_id;
  });
}

int64_t JobTable::CountUnended(const std::string& owner) const {
  const auto found = unended_.find(owner);
  return (found == unended_.end() ? 0 : found->second) +
         std::ranges::count(submissions_, owner, &Submission::owner);
}

std::shared_ptr<const v1::Program> JobTable::ProgramOf(int64_t id) const {
  const auto found = programs_.find(id);
  return found == programs_.end() ? nullptr : found->second;
}

JobSnapshot JobTable::Snapshot(int64_t id) const {
  JobSnapshot snapshot = {records_.at(id), ProgramOf(id)};
  if (const auto share = unstored_shares_.find(id); share != unstored_shares_.end()) {
    *snapshot.record.mutable_job()->mutable_shared_with() = share->second.accounts;
  }
  return snapshot;
}

absl::Status JobTable::Share(int64_t id, const Accounts& accounts) {
  GM_RETURN_IF_ERROR(Find(id).status());
  if (IsBeingShared(id)) {
    return absl::UnavailableError(absl::StrCat("an earlier change to the sharing of job ", id,
                                               " is waiting for the database; try again"));
  }
  v1::Job& job = *records_.at(id).mutable_job();
  *job.mutable_shared_with() = CommonAccounts(job.shared_with(), accounts);
  unstored_shares_[id] = {accounts, MarkChanged(id)};
  return absl::OkStatus();
}

void JobTable::WithdrawShare(int64_t id) {
  // A save that is under way may have the share, so another one must follow.
  if (unstored_shares_.erase(id) > 0) MarkChanged(id);
}

void JobTable::SetState(v1::JobRecord& record, v1::Job::State state, std::string_view reason,
                        std::string_view detail) {
  v1::Job& job = *record.mutable_job();
  if (state == v1::Job::QUEUED) {
    scheduler_.Enqueue(record);
  } else {
    scheduler_.Dequeue(job.id());
  }
  if (job.state() == state && job.reason() == reason) return;
  job.set_state(state);
  job.set_reason(Printable(reason));
  MarkChanged(job.id());
  Log(job.id(), absl::StrCat(StateName(state), ": ", job.reason(), detail));
}

void JobTable::End(v1::JobRecord& record, v1::Job::State state, std::string_view reason) {
  v1::Job& job = *record.mutable_job();
  Ending& ending = endings_[job.id()];
  if (state != v1::Job::CANCELLED) ending.shown.emplace(job.state(), job.reason());
  --unended_[job.owner()];
  if (state != v1::Job::SUCCEEDED && record.train().has_plan()) {
    effects_.last_commits.push_back(record);
  }
  ClearTraining(record);
  *job.mutable_end_time() = ToTimestamp(now_);
  SetState(record, state, reason);
}

void JobTable::SetProgram(int64_t id, std::shared_ptr<const v1::Program> program) {
  programs_[id] = std::move(program);
}

void JobTable::ClearTraining(v1::JobRecord& record) {
  record.clear_train();
  scheduler_.ForgetPlans(record.job().id());
  if (auto entry = programs_.extract(record.job().id())) {
    effects_.garbage.push_back(std::move(entry.mapped()));
  }
}

void JobTable::Warn(int64_t id, const std::string& warning) {
  auto& warnings = *records_.at(id).mutable_job()->mutable_warnings();
  const std::string text = Printable(warning);
  if (std::ranges::find(warnings, text) != warnings.end()) return;
  *warnings.Add() = text;
  if (warnings.size() > kWarningsKept) warnings.erase(warnings.begin());
  MarkChanged(id);
  Log(id, "warning: " + text);
}

void JobTable::AddProgress(int64_t id, const v1::Record& record) {
  v1::Progress& progress = *records_.at(id).mutable_job()->mutable_progress();
  // A step is not worth a write to the database. It is saved with the job's next change.
  if (record.has_step()) AddStep(record.step(), progress);
  if (!record.has_eval()) return;
  MarkChanged(id);
  auto& evaluations = *progress.mutable_evaluations();
  *evaluations.Add() = record.eval();
  if (evaluations.size() > kEvaluationsKept) evaluations.erase(evaluations.begin());
}

void JobTable::Saved(bool succeeded) {
  for (const int64_t id : saves_.FinishBatch(succeeded)) {
    const auto share = unstored_shares_.find(id);
    if (share != unstored_shares_.end() && saves_.HasStored(share->second.revision)) {
      *records_.at(id).mutable_job()->mutable_shared_with() = std::move(share->second.accounts);
      unstored_shares_.erase(share);
    }
    // A job that has changed again is finalized after its next save.
    if (!HasEnded(records_.at(id).job()) || !saves_.IsStored(id)) continue;
    ++endings_[id].open_finalizations;
    effects_.finalizations.push_back(id);
  }
  std::erase_if(unstored_requests_,
                [&](const auto& entry) { return saves_.HasStored(entry.second); });
  if (succeeded) return;
  // A full disk must not hide from users that their jobs have ended.
  for (auto& [id, ending] : endings_) ending.shown.reset();
}

void JobTable::Finalized(int64_t id) {
  if (--endings_.at(id).open_finalizations == 0 && saves_.IsStored(id)) endings_.erase(id);
}

void JobTable::MatchStorage(v1::Job& job) const {
  if (unstored_requests_.contains(job.id())) job.add_warnings(kNotStoredYet);
  const auto ending = endings_.find(job.id());
  if (ending == endings_.end() || !ending->second.shown) return;
  const auto& [state, reason] = *ending->second.shown;
  job.set_state(state);
  job.set_reason(now_ - FromTimestamp(job.end_time()) < kStoragePatience
                     ? reason
                     : "waiting for the storage, which is slow to answer, to record the job's end");
  job.clear_end_time();
  job.clear_failure();
}

v1::Job::State JobTable::ShownState(const v1::Job& job) const {
  const auto ending = endings_.find(job.id());
  return ending != endings_.end() && ending->second.shown ? ending->second.shown->first
                                                          : job.state();
}

}  // namespace gradmesh::coordinator
