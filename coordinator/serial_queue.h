#ifndef GRADMESH_COORDINATOR_SERIAL_QUEUE_H_
#define GRADMESH_COORDINATOR_SERIAL_QUEUE_H_

#include <deque>
#include <functional>
#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"

namespace gradmesh::coordinator {

// Does tasks one after another on a thread of its own, and all that are left before it goes.
class SerialQueue {
 public:
  SerialQueue() : thread_([this] { Work(); }) {}
  ~SerialQueue() { Add(nullptr); }

  void Add(std::function<void()> task) {
    const absl::MutexLock lock(mutex_);
    tasks_.push_back(std::move(task));
  }

 private:
  void Work() {
    const auto has_any = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !tasks_.empty(); };
    while (true) {
      mutex_.LockWhen(absl::Condition(&has_any));
      const std::deque<std::function<void()>> tasks = std::exchange(tasks_, {});
      mutex_.unlock();
      for (const std::function<void()>& task : tasks) {
        if (!task) return;
        task();
      }
    }
  }

  absl::Mutex mutex_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SERIAL_QUEUE_H_
