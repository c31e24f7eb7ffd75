#ifndef GRADMESH_WORKER_DAEMON_GPUS_H_
#define GRADMESH_WORKER_DAEMON_GPUS_H_

#include <memory>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "gradmesh/v1/cluster.pb.h"
#include "worker/daemon/launch.h"
#include "worker/daemon/nvml.h"

namespace gradmesh::worker {

// The GPUs that a worker offers to the coordinator. A background thread samples their memory and
// utilization, because a driver call on a failing GPU can block for longer than the heartbeat
// timeout. The class is thread-safe.
class Gpus {
 public:
  // Finds the visible GPUs, and runs gradmesh-rank-cuda to test them, which can take seconds. Each
  // usable GPU is offered as `ranks_per_gpu` equal shares.
  Gpus(const Launcher& launcher, int ranks_per_gpu);
  ~Gpus() { stopping_.Notify(); }

  // Fills in the GPUs of `info`, or the reason why there are none.
  void Describe(v1::WorkerInfo& info) const;

 private:
  absl::Status Find(const Launcher& launcher);
  void MeasureLoop();

  const int ranks_per_gpu_;
  std::unique_ptr<Nvml> nvml_;
  absl::Status found_;
  bool are_unusable_ = false;
  mutable absl::Mutex mutex_;
  std::vector<v1::Gpu> gpus_ ABSL_GUARDED_BY(mutex_);
  absl::Notification stopping_;
  std::jthread thread_;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_GPUS_H_
