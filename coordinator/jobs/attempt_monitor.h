#ifndef GRADMESH_COORDINATOR_JOBS_ATTEMPT_MONITOR_H_
#define GRADMESH_COORDINATOR_JOBS_ATTEMPT_MONITOR_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "coordinator/jobs/assignments.h"
#include "coordinator/jobs/attempt_watch.h"
#include "coordinator/jobs/compile_job.h"
#include "coordinator/jobs/staged_checkpoints.h"

namespace gradmesh::coordinator {

// Owns the running attempts, and follows each to its end. An attempt is one launch of a job's
// processes: the first prepares the data, and each later one trains. The monitor has the attempt's
// metrics stored and its checkpoints committed, and then publishes its model, queues the job again,
// or fails the job.
//
// Every answer to an effect names its attempt. One that arrives after the attempt has ended cannot
// affect a newer attempt.
class AttemptMonitor {
 public:
  struct Running {
    AttemptWatch watch;
    StagedCheckpoints staged;
    // The time of the latest step, or else of the attempt's start.
    absl::Time last_step;
    // The number of the job's records that metrics.jsonl is known to have.
    int64_t stored_records = 0;
    bool is_appending = false;
    // The newest report that has arrived during an append.
    std::optional<Effects::Append> next_append;
    // All ranks have finished, and the job is being compiled or its model published.
    bool is_concluding = false;
    // Since when a failed attempt has been waiting for its appends and commits.
    absl::Time failed_since = absl::InfiniteFuture();
    // The SaveTracker revisions of the attempt's start, and of its latest commit.
    int64_t start_revision = 0;
    int64_t commit_revision = 0;
  };

  // The parts of the StateMachine that the monitor works with.
  struct Parts {
    JobTable& jobs;
    const SaveTracker& saves;
    Assignments& assignments;
    Scheduler& scheduler;
    SlotLedger& ledger;
    WorkerRegistry& workers;
    Effects& effects;
    const absl::Time& now;
  };

  // If `has_one_worker`, that worker is never set aside, because there is no other.
  AttemptMonitor(const Parts& parts, bool has_one_worker)
      : jobs_(parts.jobs),
        saves_(parts.saves),
        assignments_(parts.assignments),
        scheduler_(parts.scheduler),
        ledger_(parts.ledger),
        workers_(parts.workers),
        effects_(parts.effects),
        now_(parts.now),
        has_one_worker_(has_one_worker) {}

  // Begins to follow the record's attempt. An `adopted` attempt comes from the database.
  void Open(const v1::JobRecord& record, bool adopted);
  // Takes what a worker says about one attempt. Returns whether FollowAll has something to act on.
  bool Report(const std::string& worker_id, std::shared_ptr<const v1::AttemptReport> report);
  // Returns how much of the report the worker need not send again.
  v1::ReportReceipt::Entry ReceiptFor(const std::string& worker_id,
                                      const v1::AttemptReport& report) const;
  // Fails the attempts that had unfinished ranks on a worker that is gone. `what` says how it went.
  void NoteLoss(const std::string& worker_id, const std::string& what);
  // Acts on everything that has been reported or answered, and on timeouts.
  void FollowAll();
  // Leaves `gap` out of every timeout.
  void Postpone(absl::Duration gap);

  // Has the attempt save a checkpoint and stop, or ends it at once if it has nothing to save. The
  // job is then queued again. A `cause` is counted in Job.restarts_by_cause.
  void RequestStop(v1::JobRecord& record, const std::string& reason, std::string_view cause = "");
  // These two end the job, and its attempt if it has one.
  void EndJob(v1::JobRecord& record, v1::Job::State state, std::string_view reason);
  void FailJob(v1::JobRecord& record, const absl::Status& status);

  // These take the answers to effects. Appended returns whether FollowAll has something to act on.
  bool Appended(const Effects::Append& append, const absl::StatusOr<int>& added);
  void Committed(const Effects::Commit& commit, const absl::StatusOr<v1::Checkpoint>& result);
  void Compiled(const Effects::Compile& compile, absl::StatusOr<CompiledJob> result);
  void Published(const v1::AttemptId& attempt, const absl::Status& status);

  bool IsCurrent(const v1::AttemptId& attempt) const;
  // The key is the id of a job.
  const std::map<int64_t, Running>& running() const { return running_; }

 private:
  // Has the report's records appended, and takes its results once they are. So a checkpoint or a
  // model is never ahead of metrics.jsonl. Returns whether it has taken any results.
  bool StoreRecords(Running& running, Effects::Append append);
  // Takes the report's shards and successful outcomes. Returns whether it has any.
  static bool TakeResults(Running& running, const Effects::Append& append);
  void WatchRanks(v1::JobRecord& record, Running& running);
  void Conclude(v1::JobRecord& record, Running& running);
  void Recover(v1::JobRecord& record, const AttemptWatch::Diagnosis& diagnosis);
  void Requeue(v1::JobRecord& record, std::string_view reason, std::string_view cause = "");
  void Close(v1::JobRecord& record);
  void ClearWorkerFailures(const v1::JobRecord& record);

  JobTable& jobs_;
  const SaveTracker& saves_;
  Assignments& assignments_;
  Scheduler& scheduler_;
  SlotLedger& ledger_;
  WorkerRegistry& workers_;
  Effects& effects_;
  const absl::Time& now_;
  const bool has_one_worker_;

  std::map<int64_t, Running> running_;
  absl::Time last_timeout_check_ = absl::InfinitePast();
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_JOBS_ATTEMPT_MONITOR_H_
