#include "coordinator/coordinator.h"

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/resolve.h"
#include "common/job/state.h"

namespace gradmesh::coordinator {
namespace {

void LogIfFailed(const absl::Status& status) {
  LOG_IF_EVERY_N_SEC(ERROR, !status.ok(), 1) << Printable(status.message());
}

}  // namespace

Coordinator::Coordinator(FileSystem& files, Options options, std::unique_ptr<Store> store)
    : files_(files),
      options_(std::move(options)),
      store_(std::move(store)),
      machine_(options_.rules) {}

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Open(FileSystem& files, Options options) {
  GM_RETURN_IF_ERROR(files.MakeDirectories(options.storage));
  GM_ASSIGN_OR_RETURN(auto store, Store::Open(options.database));
  GM_ASSIGN_OR_RETURN(std::vector<v1::JobRecord> records, store->Load());
  std::unique_ptr<Coordinator> self(new Coordinator(files, std::move(options), std::move(store)));
  const absl::MutexLock lock(self->mutex_);
  for (v1::JobRecord& record : records) self->machine_.Admit(std::move(record), absl::Now());
  return self;
}

absl::StatusOr<v1::Job> Coordinator::Submit(const v1::JobSpec& spec, bool check_only) {
  v1::JobRecord record;
  v1::Job& job = *record.mutable_job();
  GM_ASSIGN_OR_RETURN(*job.mutable_spec(), ResolveJob(spec));
  job.set_name(job.spec().name());
  job.set_state(v1::Job::QUEUED);
  job.set_check_only(check_only);
  job.mutable_submit_time()->set_seconds(absl::ToUnixSeconds(absl::Now()));

  const absl::MutexLock lock(mutex_);
  int64_t id = machine_.jobs().empty() ? 1 : machine_.jobs().rbegin()->first + 1;
  const auto directory = [&] { return JoinPath(options_.storage, absl::StrCat("jobs/", id)); };
  // Folders can outlive a database, and are never taken over.
  while (files_.Exists(directory())) ++id;
  job.set_id(id);
  job.set_directory(options_.job_directory.empty() ? directory() : options_.job_directory);
  GM_RETURN_IF_ERROR(files_.MakeDirectories(job.directory()));
  GM_RETURN_IF_ERROR(store_->Save({&record}));
  machine_.Admit(std::move(record), absl::Now());
  Settle();
  return machine_.jobs().at(id).job();
}

absl::StatusOr<v1::Job> Coordinator::Cancel(int64_t id) {
  const absl::MutexLock lock(mutex_);
  GM_RETURN_IF_ERROR(machine_.Cancel(id, absl::Now()));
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

v1::ReportReceipt Coordinator::Report(const v1::WorkerReport& report) {
  const absl::MutexLock lock(mutex_);
  v1::ReportReceipt receipt;
  for (const v1::AttemptReport& attempt : report.attempts()) {
    if (machine_.IsCurrent(attempt.attempt())) StoreRecords(attempt);
    v1::ReportReceipt::Entry& entry = *receipt.add_stored();
    *entry.mutable_attempt() = attempt.attempt();
    entry.set_records(attempt.first_record() + attempt.records_size());
  }
  machine_.Report(report, absl::Now());
  Settle();
  return receipt;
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

JobFolder& Coordinator::FolderOf(int64_t id) {
  return folders_.try_emplace(id, files_, machine_.jobs().at(id).job().directory()).first->second;
}

void Coordinator::StoreRecords(const v1::AttemptReport& report) {
  const int64_t id = report.attempt().job();
  const absl::StatusOr<int> added = FolderOf(id).AddRecords(report);
  if (!added.ok()) return machine_.Conclude(report.attempt(), added.status(), absl::Now());
  for (int i = report.records_size() - *added; i < report.records_size(); ++i) {
    machine_.AddProgress(id, report.records(i));
  }
}

void Coordinator::Settle() {
  Effects effects;
  do {
    const absl::Time now = absl::Now();
    machine_.Advance(now);
    effects = machine_.TakeEffects();
    for (const auto& [job, text] : effects.events) {
      LOG(INFO) << (job == 0 ? "" : absl::StrCat("job ", job, " ")) << text;
      if (job != 0) LogIfFailed(FolderOf(job).AddHistory(now, text));
    }
    unsaved_.merge(effects.changed_jobs);
    SaveChanges();
    for (const v1::AttemptId& attempt : effects.finished) {
      if (!machine_.IsCurrent(attempt)) continue;
      machine_.Conclude(attempt, FolderOf(attempt.job()).PublishModel(attempt.number()), now);
    }
  } while (!effects.finished.empty());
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
    LogIfFailed(FolderOf(record->job().id()).WriteStatus(record->job()));
    folders_.erase(record->job().id());
  }
  unsaved_.clear();
  changed_.SignalAll();
}

}  // namespace gradmesh::coordinator
