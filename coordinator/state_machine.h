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
#include "coordinator/fair_shares.h"
#include "coordinator/seating.h"

namespace gradmesh::coordinator {

// All the coordinator's decisions. It has no clock, socket, file or thread: events and the time go
// in, and effects come out. Its methods are in state_machine.cc, and by subject in
// state_machine_queue.cc, state_machine_start.cc and state_machine_attempts.cc.
class StateMachine {
 public:
  struct Options {
    absl::Duration worker_timeout = absl::Seconds(15);
    // The first worker to join is all there will be, so a job that does not fit it fails.
    bool has_one_worker = false;
  };

  explicit StateMachine(Options options) : options_(options), roster_(options_.worker_timeout) {}

  // Takes a job that is new, or comes from the store. The workers of an attempt that was running
  // get a full timeout to report.
  void Admit(v1::JobRecord record, absl::Time now);
  // These give NOT_FOUND, or FAILED_PRECONDITION if the job is in no state for it.
  absl::Status Cancel(int64_t id, absl::Time now);
  absl::Status Pause(int64_t id, absl::Time now);
  absl::Status Resume(int64_t id);
  absl::Status RequestCheckpoint(int64_t id);
  absl::Status Share(int64_t id, const google::protobuf::RepeatedPtrField<std::string>& accounts);
  // Takes out a job that has ended, unless another is still to start from its files.
  absl::StatusOr<v1::JobRecord> Remove(int64_t id);
  void SetEntitlement(const v1::Account& account);
  void SetDrained(const std::string& worker_name, bool is_drained) {
    roster_.SetDrained(worker_name, is_drained);
  }

  // Takes all of a report but its records, which must be stored first.
  absl::Status Report(const v1::WorkerReport& report, absl::Time now);
  void AddProgress(int64_t id, const v1::Record& record);
  void NoteHangUp(const std::string& worker_id) { roster_.NoteHangUp(worker_id); }
  // The owner has stood still for so long, which must count towards no timeout or pause.
  void Postpone(absl::Duration gap);
  // Says it once, however often it is called.
  void Warn(int64_t id, const std::string& warning);

  // Notices what has failed or finished, and starts what can start. Call it after requests, when it
  // is due, and every so often; then carry out all effects, and answer them, before any other call.
  void Advance(absl::Time now);
  // Most reports leave it false, since they only say that all is as before.
  bool is_due() const { return is_due_ || !effects_.empty(); }
  Effects TakeEffects() { return std::exchange(effects_, {}); }

  // The answers to effects.
  void Committed(const Effects::Commit& commit, const absl::StatusOr<v1::Checkpoint>& result);
  void Published(const v1::AttemptId& attempt, const absl::Status& status);
  void Rewound(int64_t id, const absl::StatusOr<Rewinding>& result);

  const std::map<int64_t, v1::JobRecord>& jobs() const { return jobs_; }
  absl::StatusOr<const v1::JobRecord*> Find(int64_t id) const;
  // With the activity of its ranks. It must exist.
  v1::Job Describe(int64_t id) const;
  bool IsCurrent(const v1::AttemptId& attempt) const;
  // The step up to which the checkpoints of a current attempt are dealt with.
  int64_t SettledStep(int64_t id) const { return running_.at(id).watch.settled_step(); }
  std::vector<Vacancy> Vacancies() const;
  // As if only the jobs that `count` held anything.
  std::vector<Vacancy> Vacancies(absl::FunctionRef<bool(int64_t)> counts) const;
  // Changes whenever OrdersFor does.
  uint64_t OrdersRevision(const std::string& worker_id) const;
  v1::Orders OrdersFor(const std::string& worker_id) const;

  struct Queued {
    FairShares::Ticket ticket;
    absl::Time since;
    absl::Time not_before = absl::InfinitePast();
    // As in Demand.
    int64_t too_small = 0;
    int64_t rank_bytes = 0;
    // An elastic job has been found not to fit on so many ranks.
    int too_few = 0;
    // The fingerprint of the last vacancies in which the job did not fit, since planning is slow.
    uint64_t refused_vacancies = 0;
    // Since when the slots that it needs have been on their way.
    absl::Time room_since = absl::InfiniteFuture();
    bool has_logged_reason = false;
    // What it asked for when it was last told to wait behind others.
    std::optional<Demand> deferred;
  };

  struct Running {
    AttemptWatch watch;
    // Of the latest, or else of the attempt's start.
    absl::Time last_step;
    absl::Time last_commit;
    absl::Time next_commit = absl::InfinitePast();
    int failed_commits = 0;
    std::optional<absl::Time> could_grow_since;
    uint64_t refused_vacancies = 0;
    // Stays set while commits come first, which they may at every turn.
    bool needs_thorough_look = false;
  };

  const std::map<int64_t, Queued>& queued() const { return queued_; }
  const std::map<int64_t, Running>& running() const { return running_; }
  const Roster& roster() const { return roster_; }
  const FairShares& shares() const { return shares_; }

 private:
  // The free slots, and what has been found not to fit them. On a large cluster that takes
  // milliseconds, so it is kept while nothing changes.
  struct Survey {
    int64_t revision = -1;
    absl::Time time;
    std::vector<Vacancy> vacancies;
    bool has_gpus = false;
    std::map<Demand, Placement> refusals;
    // For each job that was first in line, whether room is being made for it.
    std::map<int64_t, bool> makes_room;
  };

  // One walk along the queue.
  struct Round {
    // The first of the jobs that wait for busy slots, and of them the very first for each device.
    std::vector<int64_t> blocked;
    std::map<v1::DeviceType, int64_t> first;
    // A job that is about to start, and that no other may pass.
    int64_t imminent = 0;
    // By user, the first job that waits for their quota.
    std::map<const FairShares::User*, int64_t> over_quota;
    // By user, how much of their quota is kept for their first job that waits for slots.
    std::map<const FairShares::User*, int> kept;
  };

  void ListDataInUse(v1::Task::Prepare& task) const;
  absl::StatusOr<v1::JobRecord*> FindUnended(int64_t id);
  void Fail(v1::JobRecord& record, const absl::Status& status);
  void End(v1::JobRecord& record, v1::Job::State state, std::string_view reason);
  void SetState(v1::JobRecord& record, v1::Job::State state, std::string_view reason);
  void Enqueue(const v1::Job& job);
  void OpenAttempt(const v1::JobRecord& record, bool adopted);
  void CloseAttempt(v1::JobRecord& record);

  // The queue.
  void Schedule();
  // Whether the job is far back in line, and would only be told again to wait.
  bool StillWaits(int64_t id, const FairShares::User& owner, const Round& round) const;
  void Consider(v1::JobRecord& record, const FairShares::User& owner, Round& round);
  Demand DemandWithin(const v1::JobRecord& record, int most_ranks) const;
  // Whether the job should wait for the processes of its last attempt, which hold what would give
  // it more than these `ranks`, or its last GPUs.
  bool AwaitsOwnSeats(const v1::JobRecord& record, const Demand& demand, int64_t ranks) const;
  const Placement& PlacementOf(const Demand& demand, Placement& scratch);
  void WaitForSlots(v1::JobRecord& record, const Demand& demand, std::string_view need,
                    Round& round);
  // Returns whether the slots that the job needs are on their way.
  bool MakeRoom(v1::JobRecord& record, const Demand& demand);
  void Explain(v1::JobRecord& record, std::string_view reason);

  // Starting.
  absl::Status CheckCanEverRun(const v1::JobRecord& record) const;
  // If there is none, the job may have failed, or have learnt what memory to wait for.
  std::optional<Seating> TrySeating(v1::JobRecord& record, Demand demand,
                                    const std::vector<Vacancy>& vacancies);
  void Start(v1::JobRecord& record, const std::vector<Seat>& seats,
             const std::vector<int64_t>& passed);
  void ConsiderGrowing(v1::JobRecord& record, Running& running);
  absl::Status TakePrepared(v1::JobRecord& record, const v1::Prepared& prepared);

  // Running attempts.
  // Only a `thorough` look finds what time alone brings about.
  void Follow(v1::JobRecord& record, Running& running, bool thorough);
  // Returns whether there is a commit to wait for.
  bool SettleDrafts(const v1::JobRecord& record, Running& running);
  // With a `cause`, these two count a restart.
  void RequestStop(v1::JobRecord& record, const std::string& reason, std::string_view cause = "");
  void Requeue(v1::JobRecord& record, std::string_view reason, std::string_view cause = "");
  void Recover(v1::JobRecord& record, const AttemptWatch::Verdict& verdict);

  const Options options_;
  absl::Time now_;  // Of the latest event.
  std::map<int64_t, v1::JobRecord> jobs_;
  std::map<int64_t, Queued> queued_;
  std::map<int64_t, Running> running_;                   // Those with an attempt.
  std::map<std::string, std::set<int64_t>> running_on_;  // By the id of a worker.
  int64_t attempt_changes_ = 0;
  Roster roster_;
  FairShares shares_;
  Survey survey_;
  // The number of attempts that were started at one time.
  std::pair<absl::Time, int> starts_;
  absl::Time last_full_round_ = absl::InfinitePast();
  absl::Time last_thorough_look_ = absl::InfinitePast();
  bool is_due_ = false;
  Effects effects_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_STATE_MACHINE_H_
