#include "coordinator/state_machine.h"

#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/state.h"

namespace gradmesh::coordinator {

StateMachine::StateMachine(const Options& options)
    : workers_(options.worker_timeout),
      ledger_(workers_, now_),
      plans_(effects_, now_),
      scheduler_(workers_, ledger_, plans_, now_, options.has_one_worker),
      saves_(now_),
      jobs_(saves_, scheduler_, effects_, now_),
      assignments_(jobs_, saves_),
      monitor_({jobs_, saves_, assignments_, scheduler_, ledger_, workers_, effects_, now_},
               options.has_one_worker),
      launcher_(jobs_, saves_, scheduler_, monitor_, effects_, now_) {}

void StateMachine::Postpone(absl::Duration gap) {
  workers_.Postpone(gap);
  scheduler_.Postpone(gap);
  monitor_.Postpone(gap);
}

void StateMachine::Admit(v1::JobRecord record) {
  const v1::JobRecord& kept = jobs_.Add(std::move(record));
  ledger_.shares().Of(kept.job().owner()).has_had_a_job |= !HasEnded(kept.job());
  if (kept.has_attempt()) monitor_.Open(kept, /*adopted=*/true);
  for (const v1::WorkerInfo& info : kept.attempt().workers()) workers_.Expect(info, now_);
  is_due_ = true;
}

absl::Status StateMachine::Cancel(int64_t id) {
  GM_ASSIGN_OR_RETURN(const v1::JobRecord* found, jobs_.Find(id));
  if (found->job().state() == v1::Job::CANCELLED) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(v1::JobRecord * record, jobs_.FindUnended(id));
  monitor_.EndJob(*record, v1::Job::CANCELLED, "cancelled on request");
  is_due_ = true;
  return absl::OkStatus();
}

absl::Status StateMachine::Pause(int64_t id) {
  GM_ASSIGN_OR_RETURN(v1::JobRecord * record, jobs_.FindUnended(id));
  record->set_wants_pause(true);
  jobs_.MarkChanged(id);
  if (record->has_attempt()) {
    monitor_.RequestStop(*record, "paused on request");
  } else {
    jobs_.SetState(*record, v1::Job::PAUSED, "paused on request");
  }
  is_due_ = true;
  return absl::OkStatus();
}

absl::Status StateMachine::Resume(int64_t id) {
  GM_ASSIGN_OR_RETURN(v1::JobRecord * record, jobs_.FindUnended(id));
  record->set_wants_pause(false);
  jobs_.MarkChanged(id);
  if (record->job().state() == v1::Job::PAUSED) {
    jobs_.SetState(*record, v1::Job::QUEUED, "resumed on request");
  }
  is_due_ = true;
  return absl::OkStatus();
}

absl::Status StateMachine::RequestCheckpoint(int64_t id) {
  GM_ASSIGN_OR_RETURN(v1::JobRecord * record, jobs_.FindUnended(id));
  if (record->job().state() != v1::Job::RUNNING) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", id, " is ", StateName(record->job().state()), ", not running"));
  }
  record->mutable_attempt()->set_checkpoint_requests(record->attempt().checkpoint_requests() + 1);
  assignments_.Update(*record);
  return absl::OkStatus();
}

void StateMachine::SetEntitlement(const v1::Account& account) {
  FairShares::User& user = ledger_.shares().Of(account.name());
  user.share = account.share();
  user.quota = account.quota();
  is_due_ = true;
}

void StateMachine::SetDrained(const std::string& worker_name, bool is_drained) {
  workers_.SetDrained(worker_name, is_drained);
  is_due_ = true;
}

absl::StatusOr<v1::ReportReceipt> StateMachine::Report(
    const std::shared_ptr<const v1::WorkerReport>& report) {
  const v1::WorkerInfo& info = report->worker();
  GM_RETURN_IF_ERROR(workers_.CheckNewcomer(info));
  const int64_t revision = workers_.revision();
  const WorkerRegistry::Heartbeat heartbeat = workers_.Update(*report, now_);
  is_due_ |= workers_.revision() != revision;
  if (heartbeat == WorkerRegistry::Heartbeat::kJoined) {
    jobs_.Log(0, absl::StrCat(NameOf(info), " has joined with ", Counted(info.slots(), "slot")));
  }
  v1::ReportReceipt receipt;
  for (const v1::AttemptReport& attempt : report->attempts()) {
    if (heartbeat != WorkerRegistry::Heartbeat::kStale) {
      is_due_ |= monitor_.Report(info.id(), {report, &attempt});
    }
    *receipt.add_stored() = monitor_.ReceiptFor(info.id(), attempt);
  }
  return receipt;
}

void StateMachine::Saved(const absl::Status& status) {
  jobs_.Saved(status.ok());
  assignments_.ForgetStoredChanges();
  is_due_ = true;
}

void StateMachine::Appended(const Effects::Append& append, const absl::StatusOr<int>& added) {
  is_due_ |= monitor_.Appended(append, added);
}

void StateMachine::Committed(const Effects::Commit& commit,
                             const absl::StatusOr<v1::Checkpoint>& result) {
  monitor_.Committed(commit, result);
  is_due_ = true;
}

void StateMachine::Published(const v1::AttemptId& attempt, const absl::Status& status) {
  monitor_.Published(attempt, status);
  is_due_ = true;
}

void StateMachine::Rewound(int64_t id, const absl::StatusOr<RewindResult>& result) {
  launcher_.Rewound(id, result);
  is_due_ = true;
}

void StateMachine::Compiled(const Effects::Compile& compile, absl::StatusOr<CompiledJob> result) {
  monitor_.Compiled(compile, std::move(result));
  is_due_ = true;
}

void StateMachine::Planned(const Effects::Plan& plan, absl::StatusOr<CostedPlan> result) {
  plans_.Insert(plan, std::move(result));
  is_due_ = true;
}

void StateMachine::Advance() {
  for (const auto& [worker_id, what] : workers_.TakeGone(now_)) {
    jobs_.Log(0, what);
    monitor_.NoteLoss(worker_id, what);
  }
  monitor_.FollowAll();
  is_due_ = scheduler_.Schedule(launcher_);
}

Effects StateMachine::TakeEffects() {
  effects_.saves = saves_.TakeBatch();
  return std::exchange(effects_, {});
}

v1::Job StateMachine::Describe(int64_t id) const {
  v1::Job job = jobs_.records().at(id).job();
  jobs_.MatchStorage(job);
  const auto running = monitor_.running().find(id);
  if (running == monitor_.running().end()) return job;
  const AttemptWatch& watch = running->second.watch;
  for (v1::RankActivity& activity : watch.RecentActivity()) {
    *job.mutable_progress()->add_ranks() = std::move(activity);
  }
  if (const v1::ReadProgress* reading = watch.reading()) {
    *job.mutable_progress()->mutable_reading() = *reading;
  }
  return job;
}

}  // namespace gradmesh::coordinator
