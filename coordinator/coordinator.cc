#include "coordinator/coordinator.h"

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/checkpoint/folder.h"
#include "common/job/failure.h"
#include "common/job/state.h"
#include "common/storage/job_files.h"
#include "coordinator/erase.h"

namespace gradmesh::coordinator {
namespace {

void LogIfFailed(const absl::Status& status) {
  LOG_IF_EVERY_N_SEC(ERROR, !status.ok(), 1) << Printable(status.message());
}

// Ticks come several times a second, so a longer gap is a slow disk, a stopped process or a clock
// that was set.
constexpr absl::Duration kStandstill = absl::Seconds(1);
constexpr absl::Duration kLongestWait = absl::Seconds(5);

absl::StatusOr<std::string> ReadOrMakeToken(FileSystem& files, const std::string& storage) {
  const std::string path = JoinPath(storage, job_files::kStorageToken);
  if (!files.Exists(path)) GM_RETURN_IF_ERROR(ReplaceFile(files, path, RandomHex(8)));
  return ReadFile(files, path, /*limit=*/100);
}

}  // namespace

Coordinator::Coordinator(FileSystem& files, Options options, std::string token,
                         std::unique_ptr<Store> store, std::unique_ptr<Uploads> uploads)
    : files_(files),
      options_(std::move(options)),
      storage_token_(std::move(token)),
      uploads_(std::move(uploads)),
      store_(std::move(store)),
      machine_(options_.rules) {}

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Open(FileSystem& files, Options options) {
  GM_RETURN_IF_ERROR(files.MakeDirectories(options.storage));
  GM_ASSIGN_OR_RETURN(auto store, Store::Open(options.database));
  GM_ASSIGN_OR_RETURN(std::vector<v1::JobRecord> records, store->Load());
  GM_ASSIGN_OR_RETURN(std::string token, ReadOrMakeToken(files, options.storage));
  GM_ASSIGN_OR_RETURN(auto uploads, Uploads::Open(files, JoinPath(options.storage, "uploads"),
                                                  options.upload_limit));
  std::unique_ptr<Coordinator> self(new Coordinator(files, std::move(options), std::move(token),
                                                    std::move(store), std::move(uploads)));
  const absl::MutexLock lock(self->mutex_);
  GM_ASSIGN_OR_RETURN(self->last_id_, self->store_->LastId());
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> drained, self->store_->DrainedWorkers());
  for (const std::string& name : drained) self->machine_.SetDrained(name, true);
  for (v1::JobRecord& record : records) {
    const v1::Job& job = record.job();
    if (record.is_deleted()) {
      self->deleted_[job.id()] = job.directory();
      continue;
    }
    // A crash may have come between the end of a job and its last files.
    if (HasEnded(job) && !files.Exists(JoinPath(job.directory(), job_files::kStatus)) &&
        files.Exists(job.directory())) {
      self->unsaved_.insert(job.id());
    }
    self->Admit(std::move(record));
  }
  self->SaveChanges();
  return self;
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
  for (v1::ReportReceipt::Entry& entry : *receipt.mutable_stored()) {
    if (machine_.IsCurrent(entry.attempt())) {
      entry.set_settled_step(machine_.SettledStep(entry.attempt().job()));
    }
  }
  return receipt;
}

void Coordinator::NoteHangUp(const std::string& worker_id) {
  const absl::MutexLock lock(mutex_);
  machine_.NoteHangUp(worker_id);
}

void Coordinator::AwaitOrders(const v1::AwaitOrdersRequest& request,
                              std::function<void(v1::Orders)> answer) {
  Answers answers;
  {
    const absl::MutexLock lock(mutex_);
    const std::string& id = request.worker_id();
    if (auto earlier = waiters_.extract(id)) Answer(id, earlier.mapped(), /*must=*/true, answers);
    Waiter waiter = {request.known_revision(), absl::Now() + kLongestWait, std::move(answer)};
    if (!Answer(id, waiter, /*must=*/stopping_, answers)) waiters_[id] = std::move(waiter);
  }
  for (const auto& each : answers) each();
}

absl::Duration Coordinator::Tick(absl::Duration timeout) {
  const auto is_due = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return machine_.is_due() || has_news_ || stopping_;
  };
  Answers answers;
  mutex_.LockWhenWithTimeout(absl::Condition(&is_due), timeout);
  const absl::Time start = absl::Now();
  Settle();
  has_news_ = false;
  for (auto next = waiters_.begin(); next != waiters_.end();) {
    auto& [id, waiter] = *next;
    next = Answer(id, waiter, stopping_ || start >= waiter.deadline, answers) ? waiters_.erase(next)
                                                                              : std::next(next);
  }
  mutex_.unlock();
  const absl::Duration worked = absl::Now() - start;
  for (const auto& each : answers) each();
  return worked;
}

void Coordinator::Stop() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
    changed_.SignalAll();
  }
  Tick();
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
    LogIfFailed(FolderOf(id).AddEvents(report, *added));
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

bool Coordinator::Answer(const std::string& worker_id, Waiter& waiter, bool must,
                         Answers& answers) const {
  const bool is_new =
      unsaved_.empty() && machine_.OrdersRevision(worker_id) != waiter.known_revision;
  if (!is_new && !must) return false;
  v1::Orders orders;
  orders.set_revision(waiter.known_revision);
  if (is_new) orders = machine_.OrdersFor(worker_id);
  answers.emplace_back([answer = std::move(waiter.answer), orders = std::move(orders)]() mutable {
    answer(std::move(orders));
  });
  return true;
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
      if (job != 0) LogIfFailed(FolderOf(job).AddHistory(machine_.jobs().at(job).job(), now, text));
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
    const JobFolder& folder = FolderOf(record->job().id());
    LogIfFailed(folder.PublishProfile());
    LogIfFailed(folder.DiscardDrafts());
    LogIfFailed(folder.WriteStatus(record->job()));
    folders_.erase(record->job().id());
    unended_[record->job().owner()].erase(record->job().id());
  }
  unsaved_.clear();
  has_news_ = true;
  changed_.SignalAll();
}

}  // namespace gradmesh::coordinator
