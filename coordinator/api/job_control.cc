#include "coordinator/api/job_control.h"

#include <algorithm>

#include "absl/log/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/state.h"
#include "coordinator/auth/permissions.h"

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kLongestWaitToStore = absl::Seconds(20);

constexpr std::string_view kShareNotStored =
    "the sharing is not stored, because the coordinator cannot write to its database. No account "
    "has gained access. Accounts that you have left out have lost it, but get it back if the "
    "coordinator restarts before it can write. Repeat the request until it succeeds";

}  // namespace

absl::StatusOr<v1::Job> JobControl::Change(const v1::Account& caller, int64_t id,
                                           absl::FunctionRef<absl::Status(StateMachine&)> request) {
  return ChangeAndStore(caller, id, kLongestWaitToStore, request,
                        [](StateMachine& /*machine*/) { return kNotStoredYet; });
}

absl::StatusOr<v1::Job> JobControl::Cancel(const v1::Account& caller, int64_t id) {
  return ChangeAndStore(
      caller, id, kStoragePatience, [&](StateMachine& machine) { return machine.Cancel(id); },
      [](StateMachine& /*machine*/) { return kNotStoredYet; });
}

absl::StatusOr<v1::Job> JobControl::Share(const v1::Account& caller,
                                          const v1::ShareJobRequest& request) {
  const int64_t id = request.id();
  engine_.Await([&](const StateMachine& machine) { return !machine.jobs().IsBeingShared(id); },
                absl::Now() + kStoragePatience);
  const auto share = [&](StateMachine& machine) {
    GM_RETURN_IF_ERROR(CheckSharedWith(request.shared_with()));
    return machine.Share(id, request.shared_with());
  };
  const auto withdraw = [&](StateMachine& machine) {
    machine.WithdrawShare(id);
    return kShareNotStored;
  };
  GM_ASSIGN_OR_RETURN(v1::Job job,
                      ChangeAndStore(caller, id, kLongestWaitToStore, share, withdraw));
  const absl::Status copied = store_.AwaitCopy(absl::Now() + kLongestWaitToStore);
  if (copied.ok()) return job;
  return absl::AbortedError(absl::StrCat(
      "job ", id, ": the sharing has changed, and the database has that. But a database that is ",
      "rebuilt from the storage would not, because ", copied.message(),
      ". Repeat the request until it succeeds"));
}

absl::StatusOr<v1::Job> JobControl::ChangeAndStore(
    const v1::Account& caller, int64_t id, absl::Duration patience,
    absl::FunctionRef<absl::Status(StateMachine&)> request,
    absl::FunctionRef<std::string_view(StateMachine&)> give_up) {
  const absl::Time start = absl::Now();
  int64_t revision = 0;
  GM_RETURN_IF_ERROR(engine_.TryUpdate([&](StateMachine& machine) {
    GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, machine.jobs().Find(id));
    GM_RETURN_IF_ERROR(CheckMayChange(caller, record->job()));
    GM_RETURN_IF_ERROR(request(machine));
    revision = machine.saves().revision();
    return absl::OkStatus();
  }));
  const auto is_stored = [&](const StateMachine& machine) {
    return machine.saves().HasStored(revision) || machine.saves().IsStored(id);
  };
  engine_.Await(
      [&](const StateMachine& machine) {
        return is_stored(machine) || machine.saves().HasRefused(revision);
      },
      start + patience);
  GM_RETURN_IF_ERROR(engine_.TryUpdate([&](StateMachine& machine) {
    if (is_stored(machine)) return absl::OkStatus();
    const std::string_view outcome = give_up(machine);
    machine.NoteUnstoredRequest(id);
    return absl::AbortedError(absl::StrCat("job ", id, ": ", outcome));
  }));

  // The change is durable. Unless the storage is slow, the answer also waits for the copy of the
  // record, and for a cancelled job's status.json and last checkpoint.
  const absl::Time deadline = std::min(start + patience, absl::Now() + kStoragePatience);
  store_.AwaitCopy(deadline).IgnoreError();
  engine_.Await([&](const StateMachine& machine) { return !machine.jobs().IsFinalizing(id); },
                deadline);
  return engine_.Read([&](const StateMachine& machine) -> absl::StatusOr<v1::Job> {
    GM_RETURN_IF_ERROR(machine.jobs().Find(id).status());
    return machine.Describe(id);
  });
}

absl::Status JobControl::Drain(const v1::DrainWorkerRequest& request) {
  const absl::MutexLock lock(drain_mutex_);
  const bool is_known = engine_.Read([&](const StateMachine& machine) {
    return machine.workers().HasWorkerNamed(request.name());
  });
  if (!is_known) return absl::NotFoundError("there is no worker " + Quoted(request.name()));
  GM_RETURN_IF_ERROR(store_.SetDrained(request.name(), !request.undo()));
  engine_.Update(
      [&](StateMachine& machine) { machine.SetDrained(request.name(), !request.undo()); });
  store_.AwaitCopy(absl::Now() + kStoragePatience).IgnoreError();
  LOG(INFO) << "worker " << Quoted(request.name())
            << (request.undo() ? " gets work again" : " is drained");
  return absl::OkStatus();
}

}  // namespace gradmesh::coordinator
