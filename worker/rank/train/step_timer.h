#ifndef GRADMESH_WORKER_RANK_TRAIN_STEP_TIMER_H_
#define GRADMESH_WORKER_RANK_TRAIN_STEP_TIMER_H_

#include <array>
#include <chrono>
#include <utility>

#include "common/base/trace.h"
#include "gradmesh/v1/metrics.pb.h"
#include "worker/comm/comm_progress.h"

namespace gradmesh::rank {

// Divides the training thread's wall time among the phases of a step, such as waiting for data and
// computing. On a GPU it measures the host, which runs ahead of the kernels. It is not thread-safe.
class StepTimer {
 public:
  enum Work { kData, kCompute, kUpdate, kEvaluation, kCheckpoint, kExchange };

  // Ends the current phase and begins `work`. Waits for other ranks within kCompute and kUpdate
  // count as kExchange, which must not be passed here.
  void Begin(Work work) {
    const Clock::time_point now = Clock::now();
    const double waited = comm::CommProgress::Get().waited_seconds();
    const double exchange = work_ == kCompute || work_ == kUpdate ? waited - waited_before_ : 0;
    seconds_[kExchange] += exchange;
    seconds_[work_] += std::chrono::duration<double>(now - since_).count() - exchange;
    if (Trace::IsOn()) Trace::Add({"phase", kNames[work_], "", since_, now});
    work_ = work;
    since_ = now;
    waited_before_ = waited;
  }

  // These two give the totals up to the last call of Begin.
  double seconds(Work work) const { return seconds_[work]; }
  void Fill(v1::RankActivity& activity) const {
    activity.set_data_seconds(seconds_[kData]);
    activity.set_compute_seconds(seconds_[kCompute]);
    activity.set_exchange_seconds(seconds_[kExchange]);
    activity.set_update_seconds(seconds_[kUpdate]);
    activity.set_evaluation_seconds(seconds_[kEvaluation]);
    activity.set_checkpoint_seconds(seconds_[kCheckpoint]);
  }

 private:
  using Clock = Trace::Clock;

  static constexpr std::array kNames = {"wait for data", "compute", "update", "evaluate",
                                        "checkpoint"};

  Work work_ = kData;
  Clock::time_point since_ = Clock::now();
  double waited_before_ = 0;
  std::array<double, kExchange + 1> seconds_ = {};
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_STEP_TIMER_H_
