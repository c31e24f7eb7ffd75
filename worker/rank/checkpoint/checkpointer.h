#ifndef GRADMESH_WORKER_RANK_CHECKPOINT_CHECKPOINTER_H_
#define GRADMESH_WORKER_RANK_CHECKPOINT_CHECKPOINTER_H_

#include <atomic>
#include <future>
#include <optional>
#include <span>
#include <vector>

#include "absl/time/time.h"
#include "common/checkpoint/model_files.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/lease/rank_reporter.h"
#include "worker/rank/checkpoint/checkpoint_schedule.h"
#include "worker/rank/checkpoint/state_part.h"

namespace gradmesh::rank {

// Writes this rank's part of each checkpoint into the attempt's folder, and reports it to the
// coordinator, which commits the checkpoint once all ranks have reported.
//
// A failed write is reported but not returned as an error, so training goes on. A value that is not
// finite is returned as OUT_OF_RANGE. Call the methods from the training thread only.
// The methods that return a status are collectives, which all ranks must call together.
class Checkpointer {
 public:
  // `description` holds the files that describe the model, and is empty except on rank 0. All
  // arguments must outlive the checkpointer.
  Checkpointer(FileSystem& files, const v1::Task& task, const RankContext& context,
               RankReporter& reporter, const checkpoint::Description& description)
      : files_(files),
        task_(task),
        context_(context),
        reporter_(reporter),
        description_(description) {}

  // Starts the schedule, with a first interval that suits the size of `parts`. Call this first.
  absl::Status Begin(const std::vector<StatePart>& parts);

  // Waits for the previous write, copies the state to host memory, and writes the copy in the
  // background. If the previous write has stalled, this save is postponed instead. If the plan has
  // no room for a copy, this acts as SaveNow.
  absl::Status Start(const v1::TrainingState& state, std::vector<StatePart> parts);
  // Writes the state without a snapshot, and blocks until that is done. Returns whether every rank
  // has saved its part.
  absl::StatusOr<bool> SaveNow(const v1::TrainingState& state, std::vector<StatePart> parts);

  // Finds out whether the save in the background has ended, without waiting for it. Returns whether
  // a postponed save should start. This communicates only while a save is under way.
  absl::StatusOr<bool> Poll();
  // Waits until the save in the background has ended on all ranks.
  absl::Status Flush() { return Settle(absl::InfiniteDuration()); }
  // Returns whether the schedule calls for a save by this rank's clock.
  bool IsDue() const;

 private:
  // A save that has begun, and that the ranks have not yet found to have ended on all of them.
  struct OpenSave {
    int64_t step = 0;
    absl::Time start;
    CheckpointSchedule::Save own;
  };
  struct Written {
    absl::Status status;
    absl::Time end;
  };

  // Waits for this rank's write until it ends or has made no progress for `patience`. If the save
  // has then ended on all ranks, the schedule takes note of it and `open_` is cleared.
  absl::Status Settle(absl::Duration patience);
  bool AwaitWrite(absl::Duration patience) const;
  absl::Status HandleResult(const Written& written);
  Written Write(const v1::TrainingState& state, const std::vector<StatePart>& parts);
  absl::Status WriteFiles(const std::string& directory, const std::vector<StatePart>& parts,
                          v1::SavedShard& shard);
  absl::Status MaxOverRanks(std::span<double> values) const;

  FileSystem& files_;
  const v1::Task& task_;
  const RankContext& context_;
  RankReporter& reporter_;
  const checkpoint::Description& description_;

  std::optional<CheckpointSchedule> schedule_;
  std::optional<OpenSave> open_;
  bool has_postponed_ = false;
  std::vector<at::Tensor> snapshot_;
  // The time at which the write last took a block of the state, in nanoseconds.
  std::atomic<int64_t> last_progress_ = 0;
  // This member is last, because its destructor waits for the write, which uses the others.
  std::future<Written> writing_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_CHECKPOINT_CHECKPOINTER_H_
