// What clients ask about jobs that exist, and about the cluster.

#include <algorithm>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/state.h"
#include "common/job/timestamps.h"
#include "coordinator/coordinator.h"

namespace gradmesh::coordinator {

v1::ClusterInfo Coordinator::InfoFor(const v1::Account& caller) const {
  v1::ClusterInfo info;
  info.set_version(kVersion);
  *info.mutable_caller() = caller;
  *info.mutable_roots() = AccessOf(options_.files, caller.name()).readable();
  info.set_reads_anywhere(!options_.files.confines);
  info.set_storage(options_.storage);
  info.set_storage_id(storage_token_);
  return info;
}

absl::StatusOr<v1::Job> Coordinator::Change(
    const v1::Account& caller, int64_t id,
    absl::FunctionRef<absl::Status(StateMachine&, absl::Time)> request) {
  const absl::MutexLock lock(mutex_);
  GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, machine_.Find(id));
  GM_RETURN_IF_ERROR(CheckMayChange(caller, record->job()));
  GM_RETURN_IF_ERROR(request(machine_, Now()));
  Settle();
  return machine_.Describe(id);
}

absl::StatusOr<v1::Job> Coordinator::AwaitEnd(const v1::Account& caller, int64_t id,
                                              absl::Duration timeout) {
  const absl::Time deadline = absl::Now() + timeout;
  const absl::MutexLock lock(mutex_);
  for (bool is_over = timeout <= absl::ZeroDuration();;
       is_over = changed_.WaitWithDeadline(&mutex_, deadline)) {
    GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, machine_.Find(id));
    if (is_over || HasEnded(record->job())) return AsSeenBy(caller, machine_.Describe(id));
    if (stopping_) return absl::UnavailableError("the coordinator is stopping");
  }
}

absl::StatusOr<v1::ReadLogResponse> Coordinator::ReadLog(const v1::Account& caller,
                                                         const v1::ReadLogRequest& request) {
  v1::ReadLogResponse response;
  std::string directory;
  {
    const absl::MutexLock lock(mutex_);
    GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, FindReadable(caller, request.id()));
    const int ranks = record->job().spec().resources().ranks();
    if (request.rank() < 0 || request.rank() >= ranks) {
      return BadInput("job ", request.id(), " has no rank ", request.rank(),
                      "; its ranks are from 0 to ", ranks - 1);
    }
    if (request.attempt() < 0 || request.attempt() > record->attempts()) {
      return BadInput("job ", request.id(), " has had only ",
                      Counted(record->attempts(), "attempt"));
    }
    directory = record->job().directory();
    response.set_latest_attempt(record->attempts());
    response.set_job_has_ended(HasEnded(record->job()));
  }
  GM_ASSIGN_OR_RETURN(
      *response.mutable_text(),
      JobFolder(files_, directory)
          .ReadLog(request, request.attempt() > 0 ? request.attempt() : response.latest_attempt()));
  return response;
}

absl::StatusOr<v1::ReadJobFileResponse> Coordinator::ReadJobFile(
    const v1::Account& caller, const v1::ReadJobFileRequest& request) {
  std::string directory;
  {
    const absl::MutexLock lock(mutex_);
    GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, FindReadable(caller, request.id()));
    const v1::Job& job = record->job();
    if (request.name() != job_files::kMetrics) {
      if (std::ranges::count(job.model_files(), request.name()) == 0) {
        return BadInput("job ", job.id(), " has no file ", Quoted(request.name()));
      }
      if (job.state() != v1::Job::SUCCEEDED || job.check_only()) {
        return absl::FailedPreconditionError(
            absl::StrCat("job ", job.id(), " has no model; it is ", StateName(job.state())));
      }
    }
    directory = job.directory();
  }
  return JobFolder(files_, directory).Read(request);
}

absl::Status Coordinator::Delete(const v1::Account& caller, int64_t id) {
  {
    const absl::MutexLock lock(mutex_);
    GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, machine_.Find(id));
    GM_RETURN_IF_ERROR(CheckMayChange(caller, record->job()));
    GM_RETURN_IF_ERROR(MarkDeleted(id));
  }
  uploads_->Sweep();
  // If this fails, a sweep does it later.
  RemoveFiles(id).IgnoreError();
  return absl::OkStatus();
}

absl::Status Coordinator::Drain(const v1::DrainWorkerRequest& request) {
  const absl::MutexLock lock(mutex_);
  if (!machine_.roster().HasWorkerNamed(request.name())) {
    return absl::NotFoundError("there is no worker " + Quoted(request.name()));
  }
  GM_RETURN_IF_ERROR(store_->SetDrained(request.name(), !request.undo()));
  machine_.SetDrained(request.name(), !request.undo());
  LOG(INFO) << "worker " << Quoted(request.name())
            << (request.undo() ? " gets work again" : " is drained");
  Settle();
  return absl::OkStatus();
}

void Coordinator::SetEntitlement(const v1::Account& account) {
  const absl::MutexLock lock(mutex_);
  machine_.SetEntitlement(account);
}

void Coordinator::Sweep() {
  std::vector<int64_t> ids;
  {
    // Each takes a write to the database.
    constexpr size_t kMostAtOnce = 20;
    const absl::MutexLock lock(mutex_);
    const absl::Time oldest = absl::Now() - options_.retention;
    const size_t most = oldest > absl::InfinitePast() ? deleted_.size() + kMostAtOnce : 0;
    for (auto next = machine_.jobs().begin();
         next != machine_.jobs().end() && deleted_.size() < most;) {
      const v1::Job& job = next++->second.job();
      if (HasEnded(job) && FromTimestamp(job.end_time()) < oldest) {
        MarkDeleted(job.id()).IgnoreError();
      }
    }
    for (const auto& [id, directory] : deleted_) ids.push_back(id);
  }
  uploads_->Sweep();
  for (const int64_t id : ids) {
    const absl::Status status = RemoveFiles(id);
    LOG_IF_EVERY_N_SEC(ERROR, !status.ok(), 60)
        << "will try again: " << Printable(status.message());
  }
}

absl::StatusOr<const v1::JobRecord*> Coordinator::FindReadable(const v1::Account& caller,
                                                               int64_t id) const {
  GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, machine_.Find(id));
  GM_RETURN_IF_ERROR(CheckMayRead(caller, record->job()));
  return record;
}

absl::Status Coordinator::MarkDeleted(int64_t id) {
  if (!options_.job_directory.empty()) {
    return absl::FailedPreconditionError("the folder of this job is the user's own");
  }
  GM_ASSIGN_OR_RETURN(v1::JobRecord record, machine_.Remove(id));
  record.set_is_deleted(true);
  if (absl::Status saved = store_->Save({&record}); !saved.ok()) {
    record.set_is_deleted(false);
    machine_.Admit(std::move(record), Now());
    return saved;
  }
  LOG(INFO) << "job " << id << " is deleted";
  deleted_[id] = record.job().directory();
  unsaved_.erase(id);
  folders_.erase(id);
  unended_[record.job().owner()].erase(id);
  requested_.erase({record.job().owner(), record.request_id()});
  uploads_->Release(record.access());
  return absl::OkStatus();
}

absl::Status Coordinator::RemoveFiles(int64_t id) {
  absl::ReleasableMutexLock lock(mutex_);
  if (!deleted_.contains(id)) return absl::OkStatus();
  const std::string directory = deleted_.at(id);
  const bool may_come_back = machine_.roster().HasProcessesOf(id, Now());
  lock.Release();
  GM_RETURN_IF_ERROR(files_.RemoveAll(directory));
  if (may_come_back) return absl::OkStatus();
  const absl::MutexLock again(mutex_);
  GM_RETURN_IF_ERROR(store_->Remove(id));
  deleted_.erase(id);
  return absl::OkStatus();
}

}  // namespace gradmesh::coordinator
