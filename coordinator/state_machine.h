#ifndef GRADMESH_COORDINATOR_STATE_MACHINE_H_
#define GRADMESH_COORDINATOR_STATE_MACHINE_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/attempt_watch.h"
#include "coordinator/effects.h"

namespace gradmesh::coordinator {

// All the coordinator's decisions. It has no clock, socket, file or thread: events and the time go
// in, and effects come out. Its methods are in state_machine.cc, and by subject in
// state_machine_queue.cc and state_machine_attempts.cc.
class StateMachine {
 public:
  struct Options {
    absl::Duration worker_timeout = absl::Seconds(15);
    std::string cache_directory;
    // The first worker to join is all there will be, so a job that does not fit it fails.
    bool has_one_worker = false;
  };

  explicit StateMachine(Options options)
      : options_(std::move(options)), roster_(options_.worker_timeout) {}

  // Takes a job that is new, or comes from the store. The workers of an attempt that was running
  // get a full timeout to report.
  void Admit(v1::JobRecord record, absl::Time now);
  // These give NOT_FOUND, or FAILED_PRECONDITION if the job is in no state for it.
  absl::Status Cancel(int64_t id, absl::Time now);
  absl::Status Pause(int64_t id, absl::Time now);
  absl::Status Resume(int64_t id);
  absl::Status RequestCheckpoint(int64_t id);

  // Takes all of a report but its records, which must be stored first.
  absl::Status Report(const v1::WorkerReport& report, absl::Time now);
  void AddProgress(int64_t id, const v1::Record& record);
  void NoteHangUp(const std::string& worker_id) { roster_.NoteHangUp(worker_id); }
  // The owner has stood still for so long, which must count towards no timeout or pause.
  void Postpone(absl::Duration gap);
  // Says it once, however often it is called.
  void Warn(int64_t id, const std::string& warning);

  // Notices what has failed or finished, and starts what can start. Call it after events, and every
  // so often; then carry out all effects, and answer them, before any other call.
  void Advance(absl::Time now);
  Effects TakeEffects() { return std::exchange(effects_, {}); }

  // The answers to effects.
  void Committed(const Effects::Commit& commit, const absl::StatusOr<v1::Checkpoint>& result);
  void Published(const v1::AttemptId& attempt, const absl::Status& status);
  void Rewound(int64_t id, const absl::StatusOr<Rewinding>& result);

  const std::map<int64_t, v1::JobRecord>& jobs() const { return jobs_; }
  absl::StatusOr<const v1::JobRecord*> Find(int64_t id) const;
  bool IsCurrent(const v1::AttemptId& attempt) const;
  // The step up to which the checkpoints of a current attempt are dealt with.
  int64_t SettledStep(int64_t id) const { return running_.at(id).watch.settled_step(); }
  // As if the job `except` held nothing.
  std::vector<Vacancy> Vacancies(int64_t except = 0) const;
  // Changes whenever OrdersFor does.
  uint64_t OrdersRevision(const std::string& worker_id) const;
  v1::Orders OrdersFor(const std::string& worker_id) const;

 private:
  struct Queued {
    absl::Time since;
    absl::Time not_before = absl::InfinitePast();
    // The fingerprint of the last vacancies in which the job did not fit, since planning is slow.
    uint64_t refused_vacancies = 0;
  };

  struct Running {
    AttemptWatch watch;
    absl::Time next_commit = absl::InfinitePast();
    int failed_commits = 0;
    std::optional<absl::Time> could_grow_since;
    uint64_t refused_vacancies = 0;
  };

  absl::StatusOr<v1::JobRecord*> FindUnended(int64_t id);
  void Fail(v1::JobRecord& record, const absl::Status& status);
  void End(v1::JobRecord& record, v1::Job::State state, std::string_view reason);
  void SetState(v1::JobRecord& record, v1::Job::State state, std::string_view reason);

  // The queue.
  void Schedule();
  // Returns whether later jobs must wait behind it.
  bool TryToStart(v1::JobRecord& record, Queued& queued);
  absl::Status CheckCanEverRun(const v1::JobRecord& record) const;
  void Start(v1::JobRecord& record, const std::vector<Seat>& seats);
  void ConsiderGrowing(v1::JobRecord& record, Running& running);
  absl::Status TakePrepared(v1::JobRecord& record, const v1::Prepared& prepared);

  // Running attempts.
  void Follow(v1::JobRecord& record, Running& running);
  // Returns whether there is a commit to wait for.
  bool SettleDrafts(const v1::JobRecord& record, Running& running);
  void RequestStop(v1::JobRecord& record, const std::string& reason);
  void Recover(v1::JobRecord& record, const AttemptWatch::Verdict& verdict);
  void Requeue(v1::JobRecord& record, std::string_view reason);

  const Options options_;
  absl::Time now_;  // Of the latest event.
  std::map<int64_t, v1::JobRecord> jobs_;
  std::map<int64_t, Queued> queued_;
  std::map<int64_t, Running> running_;  // Those with an attempt.
  Roster roster_;
  Effects effects_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_STATE_MACHINE_H_
