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

// Writes this rank's part of each checkpoint into the attempt's folder, and reports it. Trouble
// with the disk is reported too, and is no error here: training goes on. Values that are not finite
// are.
class Checkpointer {
 public:
  // Only rank 0 has a description.
  Checkpointer(FileSystem& files, const v1::Task& task, const RankContext& context,
               RankReporter& reporter, const checkpoint::Description& description)
      : files_(files),
        task_(task),
        context_(context),
        reporter_(reporter),
        description_(description) {}

  // Copies the state and writes that in the background, if the plan has room for a copy. It first
  // waits for the write before.
  absl::Status Start(const v1::TrainingState& state, std::vector<StatePart> parts);
  // Writes from where the state is. Returns whether this rank's part is saved.
  absl::StatusOr<bool> SaveNow(const v1::TrainingState& state, std::vector<StatePart> parts);

  // Takes the result of a write that has ended, or with `wait`, of any.
  absl::Status Collect(bool wait);
  bool is_writing() const { return writing_.valid(); }
  // Since the last write has ended, or the attempt has begun.
  absl::Duration idle_time() const;
  // The last write has failed, and it is time for another. The pauses grow.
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
