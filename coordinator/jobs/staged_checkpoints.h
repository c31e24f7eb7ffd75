#ifndef GRADMESH_COORDINATOR_JOBS_STAGED_CHECKPOINTS_H_
#define GRADMESH_COORDINATOR_JOBS_STAGED_CHECKPOINTS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/jobs/job_table.h"

namespace gradmesh::coordinator {

// The checkpoints that the ranks of one attempt have written into the attempt's own folder. Once
// every rank has reported its shard, a staged checkpoint is resolved: either committed to the job's
// folder, one at a time and oldest first, or discarded.
class StagedCheckpoints {
 public:
  // `record` must outlive this object. `task` is that of its running attempt.
  StagedCheckpoints(const v1::JobRecord& record, std::shared_ptr<const v1::Task> task,
                    absl::Time now)
      : record_(&record), task_(std::move(task)), last_commit_(now) {}

  void Add(const v1::SavedShard& shard);
  // Asks for the next commit unless one is under way, and discards what is not worth a commit.
  void CommitNext(JobTable& jobs, Effects& effects, absl::Time now);
  // Takes the result of a commit. After most errors it is tried again, but not after DATA_LOSS.
  void Committed(int64_t step, const absl::Status& status, Effects& effects, absl::Time now);
  void Postpone(absl::Duration gap) { next_commit_ += gap; }

  bool is_committing() const { return is_committing_; }
  // Returns whether a checkpoint that all ranks have reported is still unresolved.
  bool HasComplete() const;
  // All checkpoints up to this step are resolved.
  int64_t resolved_step() const { return resolved_step_; }
  // The number of commits that have failed in a row, other than in an outage.
  int failures() const { return failures_; }
  // The time of the latest commit, or else of the attempt's start.
  absl::Time last_commit() const { return last_commit_; }

 private:
  using Shards = std::map<int, std::shared_ptr<const v1::SavedShard>>;  // By rank.

  bool IsComplete(const Shards& shards) const;
  void Resolve(int64_t step, Effects& effects);

  const v1::JobRecord* record_;
  std::shared_ptr<const v1::Task> task_;
  std::map<int64_t, Shards> by_step_;
  int64_t resolved_step_ = 0;
  bool is_committing_ = false;
  int failures_ = 0;
  absl::Time last_commit_;
  absl::Time next_commit_ = absl::InfinitePast();
};

// Adds a committed checkpoint to the job's list, and asks for the removal of those that
// `checkpoint.keep` no longer covers. Returns false if the list already has that step.
bool AddCommitted(const v1::Checkpoint& checkpoint, v1::Job& job, Effects& effects);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_JOBS_STAGED_CHECKPOINTS_H_
