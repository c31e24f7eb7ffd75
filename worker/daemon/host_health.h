#ifndef GRADMESH_WORKER_DAEMON_HOST_HEALTH_H_
#define GRADMESH_WORKER_DAEMON_HOST_HEALTH_H_

#include <functional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "worker/daemon/launch.h"

namespace gradmesh::worker {

// Watches what every launch needs of this host: the worker's scratch folder, space there and in
// /dev/shm, and file descriptors. Open MPI crashes without them, and names no cause. Thread-safe.
class HostHealth {
 public:
  // `launcher` must outlive this object.
  HostHealth(const Launcher& launcher, int slots) : launcher_(launcher), slots_(slots) {}

  // Calls `listen`, which must make the socket for leases, now and whenever that socket is gone.
  absl::Status KeepListening(std::function<absl::Status()> listen);

  // Makes again what is missing of the scratch folder, and looks for problems.
  void Check();
  // Does the same after a process has failed with `message`. Returns what on this host explains the
  // failure, or an empty string.
  std::string ExplainFailure(std::string_view message);

  // Returns what the latest check has found to keep processes from starting, or an empty string.
  // The text stays the same for as long as the problem does.
  std::string problem() const;

 private:
  absl::Status MendScratch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(check_mutex_);
  std::string FindProblem() ABSL_EXCLUSIVE_LOCKS_REQUIRED(check_mutex_);

  const Launcher& launcher_;
  const int slots_;
  absl::Mutex check_mutex_;
  std::function<absl::Status()> listen_ ABSL_GUARDED_BY(check_mutex_);
  absl::Time scratch_mended_ ABSL_GUARDED_BY(check_mutex_) = absl::InfinitePast();
  absl::Time ran_out_of_files_ ABSL_GUARDED_BY(check_mutex_) = absl::InfinitePast();
  // This lock is never held during a check, so that heartbeats do not wait for one.
  mutable absl::Mutex problem_mutex_;
  std::string problem_ ABSL_GUARDED_BY(problem_mutex_);
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_HOST_HEALTH_H_
