#ifndef GRADMESH_WORKER_COMM_COMM_PROGRESS_H_
#define GRADMESH_WORKER_COMM_COMM_PROGRESS_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "common/base/trace.h"

namespace gradmesh::comm {

// Counts this process's communication. Heartbeats carry the counts, from which the coordinator
// tells a hang from a long step. It is thread-safe.
class CommProgress {
 public:
  struct Snapshot {
    int64_t collectives = 0;  // Counts those that have begun.
    int64_t transfers = 0;    // Counts those that have ended.
    bool is_waiting = false;
    int awaited_rank = -1;  // A world rank, or -1 if it is unknown.
  };

  // Marks a scope in which the training thread is blocked on other ranks. Waits may nest.
  class Wait {
   public:
    explicit Wait(std::string_view name) : span_("exchange", name) {
      ++Get().collectives_;
      if (++Get().waits_ == 1) start_ = std::chrono::steady_clock::now();
    }
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait() {
      --Get().waits_;
      if (start_) {
        Get().waited_seconds_ +=
            std::chrono::duration<double>(std::chrono::steady_clock::now() - *start_).count();
      }
    }

   private:
    const Trace::Span span_;
    // Only the outermost wait has a start, so that no time counts twice.
    std::optional<std::chrono::steady_clock::time_point> start_;
  };

  static CommProgress& Get() {
    static auto* const progress = new CommProgress;
    return *progress;
  }

  // Returns the total time of the waits that have ended.
  double waited_seconds() const { return waited_seconds_; }
  void AddTransfers(int64_t count) { transfers_ += count; }
  void SetAwaitedRank(int rank) { awaited_rank_ = rank; }

  // Registers a function that amends each snapshot, until Forget(owner). A GPU's communicator needs
  // this, because its collectives run without the host.
  void Watch(const void* owner, std::function<void(Snapshot&)> amend) {
    const absl::MutexLock lock(mutex_);
    amendments_[owner] = std::move(amend);
  }
  void Forget(const void* owner) {
    const absl::MutexLock lock(mutex_);
    amendments_.erase(owner);
  }

  Snapshot Read() {
    Snapshot snapshot = {collectives_, transfers_, waits_ > 0, awaited_rank_};
    const absl::MutexLock lock(mutex_);
    for (const auto& [owner, amend] : amendments_) amend(snapshot);
    return snapshot;
  }

 private:
  std::atomic<int64_t> collectives_ = 0;
  std::atomic<int64_t> transfers_ = 0;
  std::atomic<int> waits_ = 0;
  std::atomic<double> waited_seconds_ = 0;
  std::atomic<int> awaited_rank_ = -1;
  absl::Mutex mutex_;
  std::map<const void*, std::function<void(Snapshot&)>> amendments_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_COMM_PROGRESS_H_
