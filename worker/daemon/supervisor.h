#ifndef GRADMESH_WORKER_DAEMON_SUPERVISOR_H_
#define GRADMESH_WORKER_DAEMON_SUPERVISOR_H_

#include <cstdint>
#include <map>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "common/storage/log_spool.h"
#include "worker/daemon/attempt.h"
#include "worker/daemon/gpus.h"

namespace gradmesh::worker {

// Makes the processes on this worker match the coordinator's assignments, and reports on them.
// AssignmentSet list every attempt that should run here, so any other attempt is terminated. The
// CoordinatorLink and the LeaseService both call into this class, which is thread-safe.
class Supervisor {
 public:
  Supervisor(v1::WorkerInfo info, const Gpus& gpus, Launcher launcher)
      : info_(std::move(info)), gpus_(gpus), launcher_(std::move(launcher)) {}

  // Returns the facts about this worker that are fixed at start-up.
  const v1::WorkerInfo& info() const { return info_; }

  // Starts, checks and reaps processes, and returns whether no attempt is left. Call it every few
  // milliseconds, always from one thread, which must outlive the processes that it starts.
  bool Supervise(bool is_disconnected);
  // Asks the coordinator to have this worker's attempts save a checkpoint and stop.
  void Drain();
  // Terminates all attempts, and ignores further assignments.
  void Leave();

  void SetMetricsAddress(const std::string& address);
  // Calls `read` under the lock, so `read` must not call a method that takes it.
  void ForEachAttempt(absl::FunctionRef<void(const Attempt&)> read);

  // The CoordinatorLink calls the next four methods.
  void SetInterface(const Interface& interface);
  void ApplyAssignments(const v1::AssignmentSet& assigned);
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

  static Key KeyOf(const v1::AttemptId& attempt) { return {attempt.job(), attempt.number()}; }
  void Launch(Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Attempt* Find(const v1::AttemptId& attempt) ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const v1::WorkerInfo info_;
  const Gpus& gpus_;
  const Launcher launcher_;
  LogSpool logs_{AnyFileSystem(), JoinPath(launcher_.scratch_directory, "logs"),
                 absl::InfiniteDuration()};

  absl::Mutex mutex_;
  // This clock advances only while Supervise is being called. A worker that was suspended together
  // with its ranks therefore does not declare them frozen when it wakes.
  absl::Time clock_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_tick_ ABSL_GUARDED_BY(mutex_) = absl::Now();
  Interface interface_ ABSL_GUARDED_BY(mutex_);
  std::string metrics_address_ ABSL_GUARDED_BY(mutex_);
  std::map<Key, Attempt> attempts_ ABSL_GUARDED_BY(mutex_);
  int64_t reports_ ABSL_GUARDED_BY(mutex_) = 0;
  bool report_is_due_ ABSL_GUARDED_BY(mutex_) = true;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  bool leaving_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_SUPERVISOR_H_
