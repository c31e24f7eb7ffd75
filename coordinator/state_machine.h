#ifndef GRADMESH_COORDINATOR_STATE_MACHINE_H_
#define GRADMESH_COORDINATOR_STATE_MACHINE_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "coordinator/effects.h"
#include "coordinator/jobs/attempt_launcher.h"

namespace gradmesh::coordinator {

// Makes all of the coordinator's decisions. It has no clock, socket, file, thread or lock: events
// and the time go in, and Effects come out. No method is slow. The Engine runs it in the daemon,
// and tests/simulation runs it from a seed.
//
// This class only routes each event to the parts that own the state:
//
//   JobTable, SaveTracker     the jobs' records, and which of their changes are stored
//   Scheduler, PlanCache      the queue, and the planner's answers
//   SlotLedger                which attempts and users hold slots
//   WorkerRegistry            which workers are alive
//   AttemptLauncher           the way from the queue to a running attempt
//   AttemptMonitor            running attempts, their checkpoints and their failures
//   Assignments               what each worker should be running
//
// The owner calls SetTime before each event and TakeEffects after it. It calls Advance when that is
// due, and also a few times a second for timeouts.
class StateMachine {
 public:
  struct Options {
    absl::Duration worker_timeout = absl::Seconds(5);
    // The first worker to join is all there will be, so a job that does not fit it fails.
    bool has_one_worker = false;
  };

  explicit StateMachine(const Options& options);
  StateMachine(const StateMachine&) = delete;
  StateMachine& operator=(const StateMachine&) = delete;

  void SetTime(absl::Time now) { now_ = now; }
  // Notes that the owner was not running for this long, which must count towards no timeout.
  void Postpone(absl::Duration gap);

  // See JobTable for these two.
  JobTable::SubmissionHandle BeginSubmission(const v1::JobRecord& record) {
    return jobs_.BeginSubmission(record);
  }
  void EndSubmission(JobTable::SubmissionHandle handle) { jobs_.EndSubmission(handle); }
  // Takes a job that the database has. If it has a running attempt, that attempt is adopted, and
  // its workers get a full timeout to report.
  void Admit(v1::JobRecord record);

  // These requests return NOT_FOUND, or FAILED_PRECONDITION if the job is in the wrong state.
  absl::Status Cancel(int64_t id);
  absl::Status Pause(int64_t id);
  absl::Status Resume(int64_t id);
  absl::Status RequestCheckpoint(int64_t id);
  // See JobTable for these four.
  absl::Status Share(int64_t id, const JobTable::Accounts& accounts) {
    return jobs_.Share(id, accounts);
  }
  void WithdrawShare(int64_t id) { jobs_.WithdrawShare(id); }
  absl::StatusOr<v1::JobRecord> Remove(int64_t id) { return jobs_.Remove(id); }
  void NoteUnstoredRequest(int64_t id) { jobs_.NoteUnstoredRequest(id); }
  // Takes an account's share and quota.
  void SetEntitlement(const v1::Account& account);
  void SetDrained(const std::string& worker_name, bool is_drained);

  // Takes a worker's heartbeat. The report is shared, because parts of it are kept or handed on.
  absl::StatusOr<v1::ReportReceipt> Report(const std::shared_ptr<const v1::WorkerReport>& report);
  void NoteHangUp(const std::string& worker_id) { workers_.NoteHangUp(worker_id); }
  // Adds a line to the coordinator's own log.
  void Log(std::string text) { jobs_.Log(0, std::move(text)); }

  // These take the answers to Effects.
  void Saved(const absl::Status& status);
  void Appended(const Effects::Append& append, const absl::StatusOr<int>& added);
  void Committed(const Effects::Commit& commit, const absl::StatusOr<v1::Checkpoint>& result);
  void Published(const v1::AttemptId& attempt, const absl::Status& status);
  void Rewound(int64_t id, const absl::StatusOr<RewindResult>& result);
  void Finalized(int64_t id) { jobs_.Finalized(id); }
  void Compiled(const Effects::Compile& compile, absl::StatusOr<CompiledJob> result);
  void Planned(const Effects::Plan& plan, absl::StatusOr<CostedPlan> result);

  // Notices what has failed or finished, and starts what can start. It looks at every job that has
  // not ended, so events leave that to this method, and many events cost no more than one.
  void Advance();
  // Most reports leave this false, since they only say that all is as before.
  bool is_due() const { return is_due_; }
  // The owner must copy what the effects need of their jobs before it passes in another event.
  Effects TakeEffects();

  // Returns an existing job as clients see it, with the recent activity of its ranks.
  v1::Job Describe(int64_t id) const;
  const JobTable& jobs() const { return jobs_; }
  const SaveTracker& saves() const { return saves_; }
  const Scheduler& scheduler() const { return scheduler_; }
  const SlotLedger& ledger() const { return ledger_; }
  const WorkerRegistry& workers() const { return workers_; }
  const AttemptMonitor& attempts() const { return monitor_; }
  const Assignments& assignments() const { return assignments_; }

 private:
  absl::Time now_;
  Effects effects_;
  bool is_due_ = false;

  WorkerRegistry workers_;
  SlotLedger ledger_;
  PlanCache plans_;
  Scheduler scheduler_;
  SaveTracker saves_;
  JobTable jobs_;
  Assignments assignments_;
  AttemptMonitor monitor_;
  AttemptLauncher launcher_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_STATE_MACHINE_H_
