#include "coordinator/api/job_control.h"

#include <algorithm>

#include "absl/log/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/state.h"
#include "coordinator/auth/permissions.h"

namespace gradmesh::coordinator {

absl::StatusOr<v1::Job> JobControl::Change(const v1::Account& caller, int64_t id,
                                           absl::FunctionRef<absl::Status(StateMachine&)> request) {
  return ChangeAndStore(caller, id, IfSlow::kKeepWaiting, request);
}

absl::StatusOr<v1::Job> JobControl::Cancel(const v1::Account& caller, int64_t id) {
  return ChangeAndStore(caller, id, IfSlow::kAnswerWithWarning,
                        [&](StateMachine& machine) { return machine.Cancel(id); });
}

absl::StatusOr<v1::Job> JobControl::ChangeAndStore(
    const v1::Account& caller, int64_t id, IfSlow if_slow,
    absl::FunctionRef<absl::Status(StateMachine&)> request) {
  int64_t revision = 0;
  absl::Time waiting_since = absl::Now();
  GM_RETURN_IF_ERROR(engine_.TryUpdate([&](StateMachine& machine) {
    GM_ASSIGN_OR_RETURN(const v1::JobRecord* record, machine.jobs().Find(id));
    GM_RETURN_IF_ERROR(CheckMayChange(caller, record->job()));
    GM_RETURN_IF_ERROR(request(machine));
    revision = machine.saves().revision();
    // A database that has already been silent for long is not waited for again.
    waiting_since = std::min(waiting_since, machine.saves().oldest_change());
    return absl::OkStatus();
  }));
  const auto is_stored = [&](const StateMachine& machine) {
    return machine.saves().HasStored(revision) || machine.saves().IsStored(id);
  };
  // A cancelled job should also have its status.json and its last checkpoint by the answer.
  engine_.Await(
      [&](const StateMachine& machine) {
        return is_stored(machine) && !machine.jobs().IsFinalizing(id);
      },
      waiting_since + kStoragePatience);
  if (if_slow == IfSlow::kKeepWaiting) {
    constexpr absl::Duration kLongestWait = absl::Seconds(20);
    engine_.Await(
        [&](const StateMachine& machine) {
          return is_stored(machine) || machine.saves().is_failing();
        },
        absl::Now() + kLongestWait);
  }

  v1::Job job;
  GM_RETURN_IF_ERROR(engine_.TryUpdate([&](StateMachine& machine) {
    GM_RETURN_IF_ERROR(machine.jobs().Find(id).status());
    if (!is_stored(machine)) {
      machine.NoteUnstoredRequest(id);
      if (if_slow == IfSlow::kKeepWaiting || machine.saves().is_failing()) {
        return absl::AbortedError(absl::StrCat("job ", id, ": ", kNotStoredYet));
      }
    }
    job = machine.Describe(id);
    return absl::OkStatus();
  }));
  return job;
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
  LOG(INFO) << "worker " << Quoted(request.name())
            << (request.undo() ? " gets work again" : " is drained");
  return absl::OkStatus();
}

}  // namespace gradmesh::coordinator
