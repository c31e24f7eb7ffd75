#include "coordinator/coordinator.h"

#include <random>
#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/erase.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/model_files.h"
#include "common/job/failure.h"
#include "common/job/job_file.h"
#include "common/job/resolve.h"
#include "common/job/state.h"
#include "common/storage/job_files.h"

namespace gradmesh::coordinator {
namespace {

void LogIfFailed(const absl::Status& status) {
  LOG_IF_EVERY_N_SEC(ERROR, !status.ok(), 1) << Printable(status.message());
}

// Ticks come several times a second, so a longer gap is a slow disk, a stopped process or a clock
// that was set.
constexpr absl::Duration kStandstill = absl::Seconds(1);

absl::StatusOr<std::string> ReadOrMakeToken(FileSystem& files, const std::string& storage) {
  const std::string path = JoinPath(storage, job_files::kStorageToken);
  if (!files.Exists(path)) {
    std::random_device random;
    GM_RETURN_IF_ERROR(
        WriteFile(files, path + ".draft", absl::StrCat(absl::Hex(random()), absl::Hex(random()))));
    GM_RETURN_IF_ERROR(files.Rename(path + ".draft", path));
  }
  return ReadFile(files, path, /*limit=*/100);
}

absl::StatusOr<v1::JobSpec> ReadJob(const v1::JobText& text) {
  if (!text.path().starts_with('/')) return BadInput("the path of a job file must be absolute");
  GM_ASSIGN_OR_RETURN(const JobFile file,
                      JobFile::Parse(text.text(), text.path(),
                                     std::map<std::string, std::string>(text.variables().begin(),
                                                                        text.variables().end())));
  absl::StatusOr<v1::JobSpec> resolved = ResolveJob(file.spec());
  if (!resolved.ok()) return file.Locate(resolved.status());
  return resolved;
}

}  // namespace

Coordinator::Coordinator(FileSystem& files, Options options, std::string token,
                         std::unique_ptr<Store> store)
    : files_(files),
      options_(std::move(options)),
      storage_token_(std::move(token)),
      store_(std::move(store)),
      machine_(options_.rules) {}

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Open(FileSystem& files, Options options) {
  GM_RETURN_IF_ERROR(files.MakeDirectories(options.storage));
  GM_ASSIGN_OR_RETURN(auto store, Store::Open(options.database));
  GM_ASSIGN_OR_RETURN(std::vector<v1::JobRecord> records, store->Load());
  GM_ASSIGN_OR_RETURN(std::string token, ReadOrMakeToken(files, options.storage));
  std::unique_ptr<Coordinator> self(
      new Coordinator(files, std::move(options), std::move(token), std::move(store)));
  const absl::MutexLock lock(self->mutex_);
  for (v1::JobRecord& record : records) {
    // A crash may have come between the end of a job and its last files.
    const v1::Job& job = record.job();
    if (HasEnded(job) && !files.Exists(JoinPath(job.directory(), job_files::kStatus)) &&
        files.Exists(job.directory())) {
      self->unsaved_.insert(job.id());
    }
    self->machine_.Admit(std::move(record), self->Now());
  }
  self->SaveChanges();
  return self;
}

absl::StatusOr<v1::Job> Coordinator::Submit(const v1::SubmitJobRequest& request) {
  v1::JobRecord record;
  v1::Job& job = *record.mutable_job();
  GM_ASSIGN_OR_RETURN(*job.mutable_spec(),
                      request.has_file() ? ReadJob(request.file()) : ResolveJob(request.spec()));
  for (std::string& name : checkpoint::ModelFiles(job.spec())) job.add_model_files(std::move(name));
  job.set_name(job.spec().name());
  job.set_state(v1::Job::QUEUED);
  job.set_check_only(request.check_only());
  job.set_resumed_job(request.resume_job());
  job.mutable_submit_time()->set_seconds(absl::ToUnixSeconds(absl::Now()));

  const absl::MutexLock lock(mutex_);
  if (request.resume_job() != 0) {
    GM_ASSIGN_OR_RETURN(const v1::JobRecord* earlier, machine_.Find(request.resume_job()));
    if (!HasEnded(earlier->job())) {
      return absl::FailedPreconditionError(absl::StrCat("job ", request.resume_job(),
                                                        " has not ended; it is ",
                                                        StateName(earlier->job().state())));
    }
    record.add_earlier_directories(earlier->job().directory());
    record.mutable_earlier_directories()->MergeFrom(earlier->earlier_directories());
  }
  int64_t id = machine_.jobs().empty() ? 1 : machine_.jobs().rbegin()->first + 1;
  const auto directory = [&] { return JoinPath(options_.storage, absl::StrCat("jobs/", id)); };
  // Folders can outlive a database, and are never taken over.
  while (files_.Exists(directory())) ++id;
  job.set_id(id);
  job.set_directory(options_.job_directory.empty() ? directory() : options_.job_directory);
  record.set_attempts(JobFolder(files_, job.directory()).LastAttempt());
  GM_RETURN_IF_ERROR(files_.MakeDirectories(job.directory()));
  GM_RETURN_IF_ERROR(store_->Save({&record}));
  machine_.Admit(std::move(record), Now());
  Settle();
  return machine_.jobs().at(id).job();
}

absl::StatusOr<v1::Job> Coordinator::Change(
    int64_t id, absl::FunctionRef<absl::Status(StateMachine&, absl::Time)> request) {
  const absl::MutexLock lock(mutex_);
  GM_RETURN_IF_ERROR(request(machine_, Now()));
  Settle();
  return machine_.jobs().at(id).job();
}

absl::StatusOr<v1::Job> Coordinator::AwaitEnd(int64_t id, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  const absl::MutexLock lock(mutex_);
  GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, machine_.Find(id));
  while (!HasEnded(record->job())) {
    if (stopping_) return absl::UnavailableError("the coordinator is stopping");
    if (changed_.WaitWithDeadline(&mutex_, deadline)) break;
  }
  return record->job();
}

absl::StatusOr<std::string> Coordinator::ReadLog(const v1::ReadLogRequest& request) {
  std::optional<JobFolder> folder;
  int attempt = 0;
  {
    const absl::MutexLock lock(mutex_);
    GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, machine_.Find(request.id()));
    const int ranks = record->job().spec().resources().ranks();
    if (request.rank() < 0 || request.rank() >= ranks) {
      return BadInput("job ", request.id(), " has no rank ", request.rank(),
                      "; its ranks are from 0 to ", ranks - 1);
    }
    folder.emplace(files_, record->job().directory());
    attempt = record->attempts();
  }
  return folder->ReadLog(request, attempt);
}

absl::StatusOr<v1::ReadJobFileResponse> Coordinator::ReadJobFile(
    const v1::ReadJobFileRequest& request) {
  GM_ASSIGN_OR_RETURN(const v1::Job job, AwaitEnd(request.id(), absl::ZeroDuration()));
  if (request.name() != job_files::kMetrics) {
    if (std::ranges::count(job.model_files(), request.name()) == 0) {
      return BadInput("job ", job.id(), " has no file ", Quoted(request.name()));
    }
    if (job.state() != v1::Job::SUCCEEDED || job.check_only()) {
      return absl::FailedPreconditionError(
          absl::StrCat("job ", job.id(), " has no model; it is ", StateName(job.state())));
    }
  }
  return JobFolder(files_, job.directory()).Read(request);
}

absl::StatusOr<v1::ReportReceipt> Coordinator::Report(v1::WorkerReport report) {
  v1::ReportReceipt receipt;
  if (report.worker().version() == kVersion &&
      report.worker().storage().path() != options_.storage) {
    receipt.set_storage(options_.storage);
    return receipt;
  }
  if (absl::Status refusal = CheckWorker(report.worker()); !refusal.ok()) {
    LOG(WARNING) << "refused " << NameOf(report.worker()) << ": " << Printable(refusal.message());
    return refusal;
  }

  const absl::MutexLock lock(mutex_);
  for (v1::AttemptReport& attempt : *report.mutable_attempts()) {
    v1::ReportReceipt::Entry& entry = *receipt.add_stored();
    *entry.mutable_attempt() = attempt.attempt();
    const bool is_done_with = !machine_.IsCurrent(attempt.attempt()) || StoreRecords(attempt);
    entry.set_records(attempt.first_record() + (is_done_with ? attempt.records_size() : 0));
  }
  GM_RETURN_IF_ERROR(machine_.Report(report, Now()));
  Settle();
  for (v1::ReportReceipt::Entry& entry : *receipt.mutable_stored()) {
    if (machine_.IsCurrent(entry.attempt())) {
      entry.set_settled_step(machine_.SettledStep(entry.attempt().job()));
    }
  }
  // Orders hold these too, though nothing that is stored has changed.
  const auto wants_daemons = [](const v1::AttemptReport& attempt) {
    return !attempt.daemons().empty();
  };
  if (std::ranges::any_of(report.attempts(), wants_daemons)) changed_.SignalAll();
  return receipt;
}

void Coordinator::NoteHangUp(const std::string& worker_id) {
  const absl::MutexLock lock(mutex_);
  machine_.NoteHangUp(worker_id);
}

v1::Orders Coordinator::AwaitOrders(const v1::AwaitOrdersRequest& request, absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  const absl::MutexLock lock(mutex_);
  do {
    if (unsaved_.empty() &&
        machine_.OrdersRevision(request.worker_id()) != request.known_revision()) {
      return machine_.OrdersFor(request.worker_id());
    }
  } while (!stopping_ && !changed_.WaitWithDeadline(&mutex_, deadline));
  v1::Orders unchanged;
  unchanged.set_revision(request.known_revision());
  return unchanged;
}

void Coordinator::Tick() {
  const absl::MutexLock lock(mutex_);
  Settle();
}

void Coordinator::Stop() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
  changed_.SignalAll();
}

void Coordinator::Inspect(absl::FunctionRef<void(const StateMachine&)> read) const {
  const absl::MutexLock lock(mutex_);
  read(machine_);
}

absl::Time Coordinator::Now() {
  const absl::Time now = absl::Now();
  const absl::Duration gap = now - std::exchange(last_event_, now);
  if (absl::AbsDuration(gap) > kStandstill) machine_.Postpone(gap);
  return now;
}

JobFolder& Coordinator::FolderOf(int64_t id) {
  return folders_.try_emplace(id, files_, machine_.jobs().at(id).job().directory()).first->second;
}

absl::Status Coordinator::CheckWorker(const v1::WorkerInfo& worker) const {
  if (worker.version() != kVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the worker has version ", Quoted(worker.version()), ", and the coordinator ", kVersion));
  }
  const v1::WorkerInfo::Storage& seen = worker.storage();
  if (seen.error().empty() && seen.token() == storage_token_) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the worker must see the coordinator's storage at ", options_.storage, ", but ",
                   seen.error().empty() ? "it has another folder there" : seen.error()));
}

bool Coordinator::StoreRecords(v1::AttemptReport& report) {
  const int64_t id = report.attempt().job();
  const absl::StatusOr<int> added = FolderOf(id).AddRecords(report);
  if (added.ok()) {
    for (int i = report.records_size() - *added; i < report.records_size(); ++i) {
      machine_.AddProgress(id, report.records(i));
    }
    return true;
  }
  report.clear_saved();
  EraseIf(*report.mutable_outcomes(),
          [](const v1::Outcome& outcome) { return !outcome.has_failure(); });
  if (absl::IsDataLoss(added.status())) {
    // Only training them again brings them back.
    v1::Outcome& outcome = *report.add_outcomes();
    outcome.set_blame(v1::Outcome::HOST);
    *outcome.mutable_failure() = ToFailure(added.status());
  } else {
    machine_.Warn(id, absl::StrCat("metrics and checkpoints have to wait, and training goes on: ",
                                   added.status().message()));
  }
  return false;
}

void Coordinator::Settle() {
  // One time for all rounds, so that a retry cannot come due while slow effects keep failing.
  const absl::Time now = Now();
  while (true) {
    machine_.Advance(now);
    Effects effects = machine_.TakeEffects();
    unsaved_.insert(effects.changed_jobs.begin(), effects.changed_jobs.end());
    for (const auto& [job, text] : effects.events) {
      LOG(INFO) << (job == 0 ? "" : absl::StrCat("job ", job, " ")) << text;
      if (job != 0) LogIfFailed(FolderOf(job).AddHistory(now, text));
    }
    SaveChanges();
    std::erase_if(effects.rewinds, [&](int64_t id) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return unsaved_.contains(id);
    });
    if (effects.empty()) return;
    CarryOut(effects);
  }
}

void Coordinator::CarryOut(const Effects& effects) {
  for (const Effects::Commit& commit : effects.commits) {
    machine_.Committed(
        commit, FolderOf(commit.attempt.job()).Commit(commit.attempt.number(), commit.manifest));
  }
  for (const auto& [attempt, step] : effects.discards) {
    if (machine_.IsCurrent(attempt)) {
      LogIfFailed(FolderOf(attempt.job()).Discard(attempt.number(), step));
    }
  }
  for (const std::string& directory : effects.removals) {
    LogIfFailed(checkpoint::Remove(files_, directory));
  }
  for (const v1::AttemptId& attempt : effects.publications) {
    if (machine_.IsCurrent(attempt)) {
      machine_.Published(
          attempt,
          FolderOf(attempt.job())
              .PublishModel(attempt.number(), machine_.jobs().at(attempt.job()).job().spec()));
    }
  }
  for (const int64_t id : effects.rewinds) {
    machine_.Rewound(id, FolderOf(id).Rewind(machine_.jobs().at(id)));
  }
}

void Coordinator::SaveChanges() {
  if (unsaved_.empty()) return;
  std::vector<const v1::JobRecord*> records;
  records.reserve(unsaved_.size());
  for (const int64_t id : unsaved_) records.push_back(&machine_.jobs().at(id));
  const absl::Status saved = store_->Save(records);
  if (!saved.ok()) return LogIfFailed(Annotate("will try again to store the jobs", saved));
  for (const v1::JobRecord* record : records) {
    if (!HasEnded(record->job())) continue;
    LogIfFailed(FolderOf(record->job().id()).DiscardDrafts());
    LogIfFailed(FolderOf(record->job().id()).WriteStatus(record->job()));
    folders_.erase(record->job().id());
  }
  unsaved_.clear();
  changed_.SignalAll();
}

}  // namespace gradmesh::coordinator
