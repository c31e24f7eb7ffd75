#ifndef GRADMESH_WORKER_COMM_MPI_POLLING_PACE_H_
#define GRADMESH_WORKER_COMM_MPI_POLLING_PACE_H_

#include <sys/resource.h>
#include <chrono>
#include <cstdint>
#include <thread>

namespace gradmesh::comm {

// Paces a thread that polls for a message. On a core of its own the thread spins, which answers
// soonest. Once another thread has taken the core from it in a long wait, it sleeps between polls
// for a while, since that other thread may be the very rank that it waits for.
class PollingPace {
 public:
  void Pause() {
    const Clock::time_point now = Clock::now();
    if (now - start_ < kShortWait) return;
    rusage usage = {};
    getrusage(RUSAGE_THREAD, &usage);
    if (preemptions_ >= 0 && usage.ru_nivcsw != preemptions_) shared_until_ = now + kSharedSpan;
    preemptions_ = usage.ru_nivcsw;
    if (now < shared_until_) std::this_thread::sleep_for(kNap);
  }

 private:
  using Clock = std::chrono::steady_clock;

  // Open MPI yields at each poll, which serves a short wait better than a sleep does.
  static constexpr std::chrono::milliseconds kShortWait{2};
  static constexpr std::chrono::microseconds kNap{50};
  static constexpr std::chrono::milliseconds kSharedSpan{2};

  const Clock::time_point start_ = Clock::now();
  Clock::time_point shared_until_;
  int64_t preemptions_ = -1;
};

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_MPI_POLLING_PACE_H_
