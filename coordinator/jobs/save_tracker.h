#ifndef GRADMESH_COORDINATOR_JOBS_SAVE_TRACKER_H_
#define GRADMESH_COORDINATOR_JOBS_SAVE_TRACKER_H_

#include <cstdint>
#include <set>

#include "absl/time/time.h"

namespace gradmesh::coordinator {

// Tracks which changes to jobs the database has. Changed jobs are saved in batches, one batch at a
// time, so that a burst of changes costs one transaction.
//
// Every change gets a revision number. A step that must not happen before a change is durable keeps
// that number, and waits until HasStored returns true for it.
class SaveTracker {
 public:
  explicit SaveTracker(const absl::Time& now) : now_(now) {}

  // Returns the revision of this change.
  int64_t MarkChanged(int64_t job);
  // Returns the jobs to save. The set is empty while a batch is being saved or a retry is not due.
  std::set<int64_t> TakeBatch();
  // Ends the batch, and returns the jobs that it has stored. After a failure, they are saved again.
  std::set<int64_t> FinishBatch(bool succeeded);

  int64_t revision() const { return revision_; }
  bool HasStored(int64_t revision) const { return revision <= stored_revision_; }
  // Returns whether the database has all of the job's changes.
  bool IsStored(int64_t job) const { return !changed_.contains(job) && !saving_.contains(job); }
  // Returns whether a batch with this change has failed.
  bool HasRefused(int64_t revision) const { return revision <= refused_revision_; }
  // Returns whether the latest batch has failed.
  bool is_failing() const { return retry_at_ != absl::InfinitePast(); }

 private:
  const absl::Time& now_;
  std::set<int64_t> changed_;
  std::set<int64_t> saving_;
  absl::Time retry_at_ = absl::InfinitePast();
  int64_t revision_ = 0;
  int64_t saving_revision_ = 0;
  int64_t stored_revision_ = 0;
  int64_t refused_revision_ = -1;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_JOBS_SAVE_TRACKER_H_
