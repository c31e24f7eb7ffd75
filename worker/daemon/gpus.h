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

// The GPUs that a worker offers. It measures them on a thread of its own, because a call to the
// driver of a failing GPU can take longer than a heartbeat may.
class Gpus {
 public:
  // Offers each GPU that the rank program is able to use, `ranks_per_gpu` times.
  Gpus(const Launcher& launcher, int ranks_per_gpu);
  ~Gpus() { stopping_.Notify(); }

  // Sets the fields about GPUs.
  void Describe(v1::WorkerInfo& info) const;

 private:
  absl::Status Find(const Launcher& launcher);
  void KeepMeasuring();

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
