#ifndef GRADMESH_WORKER_DAEMON_SUPERVISOR_H_
#define GRADMESH_WORKER_DAEMON_SUPERVISOR_H_

#include <cstdint>
#include <map>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "worker/daemon/attempt.h"
#include "worker/daemon/gpus.h"

namespace gradmesh::worker {

// Keeps this worker's processes in step with the coordinator's orders. Thread-safe.
class Supervisor {
 public:
  Supervisor(v1::WorkerInfo info, const Gpus& gpus, Launcher launcher)
      : info_(std::move(info)), gpus_(gpus), launcher_(std::move(launcher)) {}

  // All that never changes.
  const v1::WorkerInfo& info() const { return info_; }

  // Call it often, always from one thread that outlives the launchers. Returns whether the worker
  // has no attempt left.
  bool Supervise(bool is_coordinator_away);
  // Asks the coordinator to have the attempts save and stop.
  void Drain();
  // Ends all attempts, and takes no more.
  void Leave();

  void SetMetricsAddress(const std::string& address);
  void ForEachAttempt(absl::FunctionRef<void(const Attempt&)> read);

  // For the link to the coordinator.
  void SetInterface(const Interface& interface);
  void Obey(const v1::Orders& orders);
  // Returns as soon as there is news, and at the latest after the timeout.
  v1::WorkerReport AwaitReport(absl::Duration timeout);
  void Acknowledge(const v1::ReportReceipt& receipt);

  // For leases. A rank may be ahead of this worker's orders, so Attach waits for those.
  absl::StatusOr<v1::WorkerMessage> Attach(const v1::RankMessage::Hello& hello);
  v1::Guidance Receive(const v1::RankMessage::Hello& hello, const v1::RankMessage& message);
  void Detach(const v1::RankMessage::Hello& hello);
  void AskFor(const v1::StartDaemonRequest& request);
  void AwaitRetired(const v1::AttemptId& id);

 private:
  using Key = std::pair<int64_t, int>;

  static Key KeyOf(const v1::AttemptId& attempt) { return {attempt.job(), attempt.number()}; }
  void Launch(Attempt& attempt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Attempt* Find(const v1::AttemptId& attempt) ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const v1::WorkerInfo info_;
  const Gpus& gpus_;
  const Launcher launcher_;

  absl::Mutex mutex_;
  // It moves only while Supervise is being called, so that a host that has slept, or a stopped
  // process tree, finds no rank frozen when it wakes.
  absl::Time clock_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_tick_ ABSL_GUARDED_BY(mutex_) = absl::Now();
  Interface interface_ ABSL_GUARDED_BY(mutex_);
  std::string metrics_address_ ABSL_GUARDED_BY(mutex_);
  std::map<Key, Attempt> attempts_ ABSL_GUARDED_BY(mutex_);
  int64_t reports_ ABSL_GUARDED_BY(mutex_) = 0;
  bool has_news_ ABSL_GUARDED_BY(mutex_) = true;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  bool leaving_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_SUPERVISOR_H_
