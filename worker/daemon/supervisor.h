#ifndef GRADMESH_WORKER_DAEMON_SUPERVISOR_H_
#define GRADMESH_WORKER_DAEMON_SUPERVISOR_H_

#include <cstdint>
#include <map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "worker/daemon/attempt.h"
#include "worker/daemon/attempt_files.h"
#include "worker/daemon/gpus.h"
#include "worker/daemon/host_health.h"

namespace gradmesh::worker {

// Makes the processes on this worker match the coordinator's assignments, and reports on them. An
// AssignmentSet lists every attempt that should run here, so any other attempt is terminated. The
// CoordinatorLink and the LeaseService both call into this class, which is thread-safe.
class Supervisor {
 public:
  Supervisor(v1::WorkerInfo info, const Gpus& gpus, Launcher launcher, LocalCache cache)
      : info_(std::move(info)),
        gpus_(gpus),
        launcher_(std::move(launcher)),
        health_(launcher_, info_.slots()),
        files_(launcher_.scratch_directory, std::move(cache)) {}

  // Returns the facts about this worker that are fixed at start-up.
  const v1::WorkerInfo& info() const { return info_; }
  HostHealth& health() { return health_; }

  // Starts, checks and reaps processes, and returns whether no attempt is left. Call it every few
  // milliseconds, always from one thread, which must outlive the processes that it starts.
  bool Supervise(bool is_disconnected);
  // Has this worker's attempts save a checkpoint and stop. The coordinator is asked first, and if
  // it does not act, the ranks are told directly.
  void Drain();
  // Returns whether exiting now would lose steps that an attempt could still save or hand over.
  bool HasUnsavedWork();
  // Terminates all attempts, and ignores further assignments.
  void Leave();
  // Returns whether handovers or logs are still being written to the storage.
  bool IsWriting();

  void SetMetricsAddress(const std::string& address);
  // Calls `read` under the lock, so `read` must not call a method that takes it.
  void ForEachAttempt(absl::FunctionRef<void(const Attempt&)> read);

  // The CoordinatorLink calls the next six methods.
  void SetInterface(const Interface& interface);
  bool HasAttempts();
  // Updates and terminates attempts. Returns the new assignments, which lack their tasks.
  std::vector<v1::Assignment> ApplyAssignments(const v1::AssignmentSet& assigned);
  // Takes a new assignment with its task.
  void Start(v1::Assignment assignment);
  // Returns a report as soon as something has changed, and at the latest after the timeout.
  v1::WorkerReport AwaitReport(absl::Duration timeout);
  void Acknowledge(const v1::ReportReceipt& receipt);

  // The LeaseService calls the remaining methods. A remote mpirun can start a rank before this
  // worker has its assignments, so Attach waits for them.
  absl::StatusOr<v1::WorkerMessage> Attach(const v1::RankMessage::Hello& hello);
  v1::Guidance Receive(const v1::RankMessage::Hello& hello, const v1::RankMessage& message);
  void Detach(const v1::RankMessage::Hello& hello);
  void RequestDaemon(const v1::StartDaemonRequest& request);
  // Blocks until the attempt has begun to terminate.
  void AwaitTermination(const v1::AttemptId& id);

 private:
  using Key = std::pair<int64_t, int>;

  // An attempt, and how far the worker is with what it owes the storage at the attempt's end.
  struct Entry {
    Entry(v1::Assignment assignment, Interface interface)
        : first_rank(assignment.ranks(0)), attempt(std::move(assignment), std::move(interface)) {}

    // Returns whether the ranks on this worker will take no further step.
    bool HasEnded() const { return has_failed || succeeded_ranks == attempt.slots(); }

    const int first_rank;
    Attempt attempt;
    // A rank has got past its start, to training or inference.
    bool has_started = false;
    int succeeded_ranks = 0;
    bool has_failed = false;
    bool was_stopped = false;
    // The spool has had a shard since the last handover.
    bool has_new_shards = false;
    AttemptFiles::IsDone handover;
    AttemptFiles::IsDone log_upload;
    // Outcomes wait for those two writes, but only until this time.
    std::optional<absl::Time> outcomes_held_until;
    bool met_outage_at_launch = false;
    // What HostHealth has said of the attempt's first failure.
    std::optional<std::string> host_cause;
  };

  static Key KeyOf(const v1::AttemptId& attempt) { return {attempt.job(), attempt.number()}; }
  v1::Guidance GuidanceFor(const Attempt& attempt) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void Launch(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Starts the writes that are due at the end of an attempt.
  void WindUp(Entry& entry, bool is_disconnected) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void HandOver(Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Adds to the report's failures what the worker knows of their causes.
  void ExplainFailures(v1::AttemptReport& report) ABSL_LOCKS_EXCLUDED(mutex_);
  Entry* Find(const v1::AttemptId& attempt) ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const v1::WorkerInfo info_;
  const Gpus& gpus_;
  const Launcher launcher_;
  HostHealth health_;
  const AttemptFiles files_;

  absl::Mutex mutex_;
  // This clock advances only while Supervise is being called. A worker that was suspended together
  // with its ranks therefore does not declare them frozen when it wakes.
  absl::Time clock_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_tick_ ABSL_GUARDED_BY(mutex_) = absl::Now();
  absl::Time next_health_check_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  Interface interface_ ABSL_GUARDED_BY(mutex_);
  std::string metrics_address_ ABSL_GUARDED_BY(mutex_);
  std::map<Key, Entry> attempts_ ABSL_GUARDED_BY(mutex_);
  std::vector<AttemptFiles::IsDone> writes_ ABSL_GUARDED_BY(mutex_);
  int64_t reports_ ABSL_GUARDED_BY(mutex_) = 0;
  bool report_is_due_ ABSL_GUARDED_BY(mutex_) = true;
  std::optional<absl::Time> draining_since_ ABSL_GUARDED_BY(mutex_);
  bool stops_ranks_ ABSL_GUARDED_BY(mutex_) = false;
  bool leaving_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_SUPERVISOR_H_
