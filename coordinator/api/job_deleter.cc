#include "coordinator/api/job_deleter.h"

#include <vector>

#include "absl/log/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/state.h"
#include "common/job/timestamps.h"

namespace gradmesh::coordinator {
namespace {

// Each deletion takes a write to the database.
constexpr int kMostDeletionsInSweep = 20;
// A job that has just ended gets this long for its last writes before its deletion is refused.
constexpr absl::Duration kLongestWaitToDelete = absl::Seconds(10);

}  // namespace

void JobDeleter::AddDeleted(const v1::Job& job) {
  const absl::MutexLock lock(mutex_);
  deleted_[job.id()] = job.directory();
}

absl::Status JobDeleter::Delete(const v1::Account& caller, int64_t id) {
  GM_ASSIGN_OR_RETURN(const bool has_ended,
                      engine_.Read([&](const StateMachine& machine) -> absl::StatusOr<bool> {
                        GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, machine.jobs().Find(id));
                        GM_RETURN_IF_ERROR(CheckMayChange(caller, record->job()));
                        return HasEnded(record->job());
                      }));
  GM_RETURN_IF_ERROR(store_.WhileFreeingSpace([&] {
    engine_.Await(
        [&](const StateMachine& machine) {
          return !has_ended || (machine.saves().IsStored(id) && !machine.jobs().HasLastWrites(id));
        },
        absl::Now() + kLongestWaitToDelete);
    return MarkDeleted(id);
  }));
  // A full disk refuses the copy, and only removing the files can mend that.
  store_.AwaitCopy(absl::Now() + kStoragePatience).IgnoreError();
  uploads_.Sweep();
  // If this fails, a sweep does it later.
  RemoveFiles(id).IgnoreError();
  return absl::OkStatus();
}

void JobDeleter::Sweep() {
  const absl::Time oldest = absl::Now() - options_.retention;
  const std::vector<int64_t> expired = engine_.Read([&](const StateMachine& machine) {
    std::vector<int64_t> ids;
    if (oldest == absl::InfinitePast()) return ids;
    for (const auto& [id, record] : machine.jobs().records()) {
      if (HasEnded(record.job()) && FromTimestamp(record.job().end_time()) < oldest) {
        ids.push_back(id);
      }
    }
    return ids;
  });
  int deletions = 0;
  for (const int64_t id : expired) {
    const absl::Status status = store_.WhileFreeingSpace([&] { return MarkDeleted(id); });
    if (status.ok() && ++deletions == kMostDeletionsInSweep) break;
  }
  uploads_.Sweep();

  absl::ReleasableMutexLock lock(mutex_);
  const std::map<int64_t, std::string> deleted = deleted_;
  lock.Release();
  for (const auto& [id, directory] : deleted) {
    const absl::Status status = RemoveFiles(id);
    LOG_IF_EVERY_N_SEC(ERROR, !status.ok(), 60)
        << "will try again: " << Printable(status.message());
  }
  store_.RefillReserve();
}

absl::Status JobDeleter::MarkDeleted(int64_t id) {
  if (!options_.job_directory.empty()) {
    return absl::FailedPreconditionError(
        "this job runs in a folder that its user chose, which the coordinator does not delete");
  }
  v1::JobRecord record;
  GM_RETURN_IF_ERROR(engine_.TryUpdate([&](StateMachine& machine) {
    GM_ASSIGN_OR_RETURN(record, machine.Remove(id));
    return absl::OkStatus();
  }));
  record.set_is_deleted(true);
  if (absl::Status saved = store_.Save({JobSnapshot{record}}); !saved.ok()) {
    record.set_is_deleted(false);
    engine_.Update([&](StateMachine& machine) { machine.Admit(std::move(record)); });
    return saved;
  }
  LOG(INFO) << "job " << id << " is deleted";
  AddDeleted(record.job());
  uploads_.Release(record.access());
  return absl::OkStatus();
}

absl::Status JobDeleter::RemoveFiles(int64_t id) {
  absl::ReleasableMutexLock lock(mutex_);
  if (!deleted_.contains(id)) return absl::OkStatus();
  const std::string directory = deleted_.at(id);
  lock.Release();
  // A process that is still running could write the folder again, so a later sweep looks once more.
  const bool may_come_back = engine_.Read([&](const StateMachine& machine) {
    return machine.workers().HasProcessesOf(id, absl::Now());
  });
  GM_RETURN_IF_ERROR(files_.RemoveAll(directory));
  // In an object store, unfinished uploads take space although no listing shows them.
  GM_RETURN_IF_ERROR(files_.RemoveDrafts({directory}));
  if (may_come_back) return absl::OkStatus();
  GM_RETURN_IF_ERROR(store_.Remove(id));
  const absl::MutexLock again(mutex_);
  deleted_.erase(id);
  return absl::OkStatus();
}

}  // namespace gradmesh::coordinator
