#include "coordinator/task_pool.h"

#include <pthread.h>

#include <utility>

#include "absl/strings/str_cat.h"

namespace gradmesh::coordinator {
namespace {

constexpr size_t kLongestName = 15;  // Linux allows no more for a thread.

}  // namespace

TaskPool::~TaskPool() {
  const auto is_idle = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return queues_.empty(); };
  const absl::MutexLock lock(mutex_, absl::Condition(&is_idle));
  is_closing_ = true;
  has_work_.SignalAll();
}

void TaskPool::Add(int64_t key, std::function<void()> task) {
  const absl::MutexLock lock(mutex_);
  std::deque<std::function<void()>>& queue = queues_[key];
  queue.push_back(std::move(task));
  if (queue.size() > 1) return;
  ready_.push_back(key);
  if (busy_threads_ + ready_.size() > threads_.size() && threads_.size() < most_threads_) {
    threads_.emplace_back([this] { Work(); });
  }
  has_work_.Signal();
}

void TaskPool::Work() {
  const absl::MutexLock lock(mutex_);
  while (true) {
    while (ready_.empty() && !is_closing_) has_work_.Wait(&mutex_);
    if (ready_.empty()) return;
    const int64_t key = ready_.front();
    ready_.pop_front();
    std::deque<std::function<void()>>& queue = queues_.at(key);
    std::function<void()> task = std::move(queue.front());
    ++busy_threads_;
    mutex_.unlock();
    pthread_setname_np(pthread_self(),
                       absl::StrCat(name_, "-", key).substr(0, kLongestName).c_str());
    task();
    task = nullptr;  // What the task has captured may be large, so it is freed without the lock.
    mutex_.lock();
    --busy_threads_;
    queue.pop_front();
    if (queue.empty()) {
      queues_.erase(key);
    } else {
      ready_.push_back(key);
    }
  }
}

}  // namespace gradmesh::coordinator
