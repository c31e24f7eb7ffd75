#ifndef GRADMESH_COORDINATOR_ENGINE_H_
#define GRADMESH_COORDINATOR_ENGINE_H_

#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "coordinator/effect_executor.h"
#include "coordinator/state_machine.h"

namespace gradmesh::coordinator {

// Runs the StateMachine in the daemon: gives it a clock and a lock, and starts its effects after
// every event. Thread-safe.
//
// Status, cancel and /metrics all need this lock. So a function that is passed in here must not
// touch a file, the database or the network, plan, or copy a Program.
class Engine {
 public:
  Engine(const StateMachine::Options& options, FileSystem& files, Store& store);
  // Stops planning, and waits for the work on files and the database.
  ~Engine();

  // Calls `read` with the StateMachine, and returns what that returns.
  template <typename Function>
  auto Read(Function read) const {
    const absl::MutexLock lock(mutex_);
    return read(std::as_const(machine_));
  }
  // Passes an event to the StateMachine, and starts the effects that it causes.
  void Update(absl::FunctionRef<void(StateMachine&)> event);
  // Does the same for an event that can be refused.
  absl::Status TryUpdate(absl::FunctionRef<absl::Status(StateMachine&)> event);
  // Waits until `is_done` holds, the deadline has passed or Stop is called, and returns whether it
  // holds. It is evaluated after every event, so it must be cheap.
  bool Await(absl::FunctionRef<bool(const StateMachine&)> is_done, absl::Time deadline) const;

  // Waits until the StateMachine is due or the timeout is over, and then advances it. Returns how
  // long it has held the lock.
  absl::Duration Tick(absl::Duration timeout);
  // Advances the StateMachine until no effect is under way and nothing is due.
  void Flush();
  // Stops all planning, and ends every wait in Await and Tick, now and later.
  void Stop();
  bool is_stopping() const;

 private:
  // Sets the StateMachine's time, and returns it.
  absl::Time ReadClock() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  StateMachine machine_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_event_ ABSL_GUARDED_BY(mutex_) = absl::Now();
  bool is_stopping_ ABSL_GUARDED_BY(mutex_) = false;
  // This comes last, so that its threads are joined before the StateMachine goes.
  EffectExecutor executor_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_ENGINE_H_
