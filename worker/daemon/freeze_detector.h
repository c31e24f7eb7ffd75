// Tells a frozen rank from a slow one, by what the kernel says of its process.

#ifndef GRADMESH_WORKER_DAEMON_FREEZE_DETECTOR_H_
#define GRADMESH_WORKER_DAEMON_FREEZE_DETECTOR_H_

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

namespace gradmesh::worker {

struct ProcessSample {
  enum class State {
    kRunnable,  // A thread runs, or waits for a processor.
    kStopped,   // A signal, a debugger or the cgroup freezer has stopped the process.
    kInKernel,  // A thread waits in the kernel and cannot be interrupted, or the state is unknown.
    kAsleep,
  };
  State state = State::kInKernel;
  // The sum of the process's clock ticks and page faults, which rises while it does anything.
  int64_t work = 0;
};

// Reads /proc. Those reads wait neither for a disk nor for the process's memory.
ProcessSample SampleProcess(pid_t pid);

// Returns how long a process may stand still if all evidence says that it is frozen. That is a
// third of the job's `hang_timeout`, but at least two seconds.
absl::Duration FreezeTimeout(absl::Duration hang_timeout);

// Watches one rank's heartbeats. The more signs of life a silent rank shows, the longer it may be
// silent. The class reads no clock itself, and is not thread-safe.
class FreezeDetector {
 public:
  // A rank that `uses_gpu` asks the driver for each heartbeat, and can be asleep on its lock.
  FreezeDetector(absl::Duration hang_timeout, bool uses_gpu)
      : hang_timeout_(hang_timeout), uses_gpu_(uses_gpu) {}

  // Returns the evidence, in words, if a rank that was last heard at `last_heard` is frozen.
  // `sample` is called only while the rank is silent, and a few times a second at most.
  std::optional<std::string> Check(absl::Time last_heard, absl::Time now,
                                   absl::FunctionRef<ProcessSample()> sample);

 private:
  absl::Duration hang_timeout_;
  bool uses_gpu_;
  absl::Time last_sampled_ = absl::InfinitePast();
  absl::Time last_active_ = absl::InfinitePast();
  int64_t work_ = 0;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_FREEZE_DETECTOR_H_
