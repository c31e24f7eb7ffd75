#ifndef GRADMESH_COORDINATOR_TASK_POOL_H_
#define GRADMESH_COORDINATOR_TASK_POOL_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace gradmesh::coordinator {

// Runs tasks in the background. Tasks with the same key run one at a time, in the order in which
// they were added. Tasks with different keys run side by side, so a task that hangs holds up only
// its own key and one thread. Threads are started as they are needed. Thread-safe.
class TaskPool {
 public:
  // A thread is named NAME-KEY after its task, so that `top -H` and debuggers show which job it is
  // working on or stuck in.
  TaskPool(std::string name, size_t most_threads)
      : name_(std::move(name)), most_threads_(most_threads) {}
  // Waits for all tasks, including those that they add.
  ~TaskPool();

  // Never waits for a task, so the caller may hold a lock that tasks take.
  void Add(int64_t key, std::function<void()> task);

 private:
  void Work();

  const std::string name_;
  const size_t most_threads_;
  absl::Mutex mutex_;
  absl::CondVar has_work_;
  // A task keeps its place at the front of its queue while it runs.
  std::map<int64_t, std::deque<std::function<void()>>> queues_ ABSL_GUARDED_BY(mutex_);
  // The keys whose first task waits for a thread.
  std::deque<int64_t> ready_ ABSL_GUARDED_BY(mutex_);
  size_t busy_threads_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_closing_ ABSL_GUARDED_BY(mutex_) = false;
  // This comes last, so that the threads are joined before the other members go.
  std::vector<std::jthread> threads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_TASK_POOL_H_
