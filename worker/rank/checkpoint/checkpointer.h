#ifndef GRADMESH_WORKER_RANK_CHECKPOINT_CHECKPOINTER_H_
#define GRADMESH_WORKER_RANK_CHECKPOINT_CHECKPOINTER_H_

#include <future>
#include <vector>

#include "absl/time/time.h"
#include "common/checkpoint/model_files.h"
#include "gradmesh/v1/task.pb.h"
#include "worker/lease/rank_reporter.h"
#include "worker/rank/checkpoint/state_part.h"

namespace gradmesh::rank {

// Writes this rank's part of each checkpoint into the attempt's folder, and reports it to the
// coordinator, which commits the checkpoint once all ranks have reported.
//
// A failed write is reported but not returned as an error, so training goes on. A value that is not
// finite is returned as OUT_OF_RANGE. Call the methods from the training thread only.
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

  // Waits for the previous write, copies the state to host memory, and writes the copy in the
  // background. If the plan has no room for a copy, this acts as SaveNow.
  absl::Status Start(const v1::TrainingState& state, std::vector<StatePart> parts);
  // Writes the state without a snapshot, and blocks until that is done. Returns whether this rank's
  // part was saved.
  absl::StatusOr<bool> SaveNow(const v1::TrainingState& state, std::vector<StatePart> parts);

  // Handles the result of a background write that has ended. With `wait`, it blocks until the write
  // ends.
  absl::Status Collect(bool wait);
  bool is_writing() const { return writing_.valid(); }
  // Returns the time since the last write ended or the attempt began, and zero during a write.
  absl::Duration idle_time() const;
  // Returns whether the last write failed and its backoff, which doubles with each failure, has
  // passed.
  bool wants_retry() const { return has_failed() && idle_time() >= retry_delay_; }

 private:
  bool has_failed() const { return retry_delay_ > absl::ZeroDuration(); }
  absl::Status Write(const v1::TrainingState& state, const std::vector<StatePart>& parts) const;
  absl::Status WriteFiles(const std::string& directory, const std::vector<StatePart>& parts,
                          v1::SavedShard& shard) const;
  absl::Status HandleResult(const absl::Status& written);

  FileSystem& files_;
  const v1::Task& task_;
  const RankContext& context_;
  RankReporter& reporter_;
  const checkpoint::Description& description_;

  std::vector<at::Tensor> snapshot_;
  std::chrono::steady_clock::time_point idle_since_ = std::chrono::steady_clock::now();
  absl::Duration retry_delay_;
  std::future<absl::Status> writing_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_CHECKPOINT_CHECKPOINTER_H_
