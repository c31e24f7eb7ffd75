#ifndef GRADMESH_WORKER_RANK_CHECKPOINT_CHECKPOINT_SCHEDULE_H_
#define GRADMESH_WORKER_RANK_CHECKPOINT_CHECKPOINT_SCHEDULE_H_

#include <cstdint>

#include "absl/time/time.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh::rank {

// Decides when the clock calls for a checkpoint: after the job's `every_seconds`, after a failed
// save, or, if the job names no interval, so that saving takes about 1% of the time. The class
// reads no clock itself, and is not thread-safe.
class CheckpointSchedule {
 public:
  // How a save went, over all ranks. Both times are those of the slowest rank.
  struct Save {
    bool has_failed = false;
    // The time from the start of the copy to the end of the write.
    absl::Duration cost;
    // The part of `cost` for which training stood still.
    absl::Duration stall;
  };

  // Training begins at `now`. `bytes` is the most that any one rank has to save.
  CheckpointSchedule(const v1::CheckpointSpec& spec, int64_t bytes, absl::Time now);

  // Takes note of a save that has ended, whatever called for it.
  void Record(const Save& save, absl::Time now);

  bool IsDue(absl::Time now) const { return now - last_end_ >= interval(); }
  // Returns the time from the end of the last save to the next, which may be infinite.
  absl::Duration interval() const;
  // Returns how long training may wait for a write that makes no progress. That is zero after a
  // failed save, so that an outage holds up training only once.
  absl::Duration patience() const;
  bool is_automatic() const { return is_automatic_; }
  bool has_failed() const { return retry_delay_ > absl::ZeroDuration(); }

 private:
  bool is_automatic_;
  absl::Duration interval_ = absl::InfiniteDuration();
  absl::Duration expected_cost_;
  // The next save counts as costing at most this, so that one slow save changes little.
  absl::Duration cost_limit_;
  absl::Duration retry_delay_;
  absl::Time last_end_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_CHECKPOINT_CHECKPOINT_SCHEDULE_H_
