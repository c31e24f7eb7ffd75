#ifndef GRADMESH_WORKER_RANK_FEED_PREFETCHER_H_
#define GRADMESH_WORKER_RANK_FEED_PREFETCHER_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/base/box.h"

namespace gradmesh::rank {

// Calls `make` for each number of a range on a background thread, up to `depth` items ahead of
// their use. One thread may call Next, at most once for each number.
template <typename Item>
class Prefetcher {
 public:
  Prefetcher(Range numbers, int depth, std::function<Item(int64_t)> make)
      : depth_(depth), thread_([this, numbers, make = std::move(make)] { Fill(numbers, make); }) {}

  ~Prefetcher() {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }

  // Waits for the next item. Rethrows what `make` has thrown.
  Item Next() {
    const absl::MutexLock lock(mutex_, absl::Condition(this, &Prefetcher::HasItem));
    std::future<Item> item = std::move(ready_.front());
    ready_.pop_front();
    return item.get();
  }

 private:
  bool HasItem() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !ready_.empty(); }
  // Waking only when half is gone saves most of the switches between threads.
  bool ShouldResume() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || 2 * std::ssize(ready_) <= depth_;
  }

  void Fill(Range numbers, const std::function<Item(int64_t)>& make) {
    for (int64_t number = numbers.begin; number < numbers.end; ++number) {
      std::packaged_task<Item(int64_t)> task(std::cref(make));
      task(number);
      const absl::MutexLock lock(mutex_);
      ready_.push_back(task.get_future());
      if (std::ssize(ready_) >= depth_) {
        mutex_.Await(absl::Condition(this, &Prefetcher::ShouldResume));
      }
      if (stopping_) return;
    }
  }

  const int depth_;
  absl::Mutex mutex_;
  std::deque<std::future<Item>> ready_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_FEED_PREFETCHER_H_
