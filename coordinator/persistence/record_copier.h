#ifndef GRADMESH_COORDINATOR_PERSISTENCE_RECORD_COPIER_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_RECORD_COPIER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "coordinator/persistence/record_folder.h"
#include "coordinator/task_pool.h"

namespace gradmesh::coordinator {

// Copies what the database has stored to the RecordFolder. It works in the background, so that
// slow or absent storage does not hold up the database.
//
// Each round writes the newest record of every changed job, in parallel, and a write that fails is
// repeated in the next round. A round starts at once if a job's state has changed or a caller
// waits. Mere progress is copied at most once a second. Thread-safe.
class RecordCopier {
 public:
  // The folder has all changes up to `copied_revision`, and the Programs of the jobs `programs`.
  RecordCopier(RecordFolder folder, int64_t copied_revision, const std::set<int64_t>& programs);
  // Writes what is left, unless the last round has failed.
  ~RecordCopier();

  // Takes a transaction of the database. Calls must come in the order of the transactions.
  void Add(const ClusterState& cluster, std::vector<JobSnapshot> jobs);
  void Remove(int64_t id);
  // Waits until the folder has all that was added or removed before this call. Returns an error if
  // a write fails or the deadline passes first.
  absl::Status Await(absl::Time deadline);

 private:
  // A job that is to be removed has no snapshot.
  using Changes = std::map<int64_t, std::optional<JobSnapshot>>;

  void Work();
  // Leaves in `changes` those that have failed.
  absl::Status WriteRound(const ClusterState& cluster, Changes& changes);
  absl::Status WriteJob(int64_t id, const std::optional<JobSnapshot>& job);

  const RecordFolder folder_;
  // This revision needs no lock, because only WriteRound uses it.
  int64_t copied_revision_;

  absl::Mutex mutex_;
  ClusterState cluster_ ABSL_GUARDED_BY(mutex_);
  Changes changes_ ABSL_GUARDED_BY(mutex_);
  // The Program that each job's file has. An expired pointer stands for an unknown one.
  std::map<int64_t, std::weak_ptr<const v1::Program>> programs_ ABSL_GUARDED_BY(mutex_);
  // The last state and attempt that were added for each job that has not ended.
  std::map<int64_t, std::pair<int, int>> stages_ ABSL_GUARDED_BY(mutex_);
  // Requests are numbered. These are the last that was made, tried and written.
  int64_t requested_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t tried_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t written_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status last_result_ ABSL_GUARDED_BY(mutex_);
  bool is_urgent_ ABSL_GUARDED_BY(mutex_) = false;
  bool is_closing_ ABSL_GUARDED_BY(mutex_) = false;

  TaskPool writers_;
  // This comes last, so that it is joined before the other members go.
  std::jthread thread_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_RECORD_COPIER_H_
