#ifndef GRADMESH_COORDINATOR_JOBS_ATTEMPT_WATCH_H_
#define GRADMESH_COORDINATOR_JOBS_ATTEMPT_WATCH_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/jobs/restart_causes.h"
#include "coordinator/scheduling/worker_registry.h"

namespace gradmesh::coordinator {

// Collects what the workers report about the ranks of one attempt, and diagnoses failures and hangs
// from it. Nothing here is stored: after a restart of the coordinator, the workers report it again.
class AttemptWatch {
 public:
  // Why an attempt has failed.
  struct Diagnosis {
    v1::Failure failure;
    v1::Outcome::Blame blame = v1::Outcome::HOST;
    std::string worker_id;  // Empty if no single worker is to blame.
    std::string_view cause = cause::kRankError;
  };

  // An `adopted` attempt was running before the coordinator restarted. `record` must outlive this
  // object.
  AttemptWatch(const v1::JobRecord& record, bool adopted, absl::Time now)
      : record_(&record),
        first_step_(record.job().progress().last_step().step()),
        has_trained_(adopted),
        started_(now),
        moved_(now) {}

  // Returns whether this worker runs the rank. A worker is believed only about its own ranks.
  bool RunsOn(int rank, const std::string& worker_id) const;
  // Takes the ranks' statuses and failures. Returns the ranks' new warnings.
  std::vector<std::string> Observe(const std::string& worker_id, const v1::AttemptReport& report,
                                   absl::Time now);
  void NoteSuccess(const std::shared_ptr<const v1::Outcome>& outcome);
  void NoteFailure(const v1::Outcome& outcome, absl::Time now);
  // Notes that a worker is gone. `what` says how.
  void NoteLoss(const std::string& worker_id, const std::string& what, absl::Time now);
  // Restarts the timeouts of an attempt that its workers have not been told about yet.
  void NoteNotLaunched(absl::Time now) { started_ = moved_ = now; }
  // Leaves `gap` out of every timeout.
  void Postpone(absl::Duration gap);

  // Returns the root cause, once the attempt has failed and every worker has had time to report.
  std::optional<Diagnosis> Diagnose(const WorkerRegistry& workers, absl::Time now) const;
  // Returns a warning once for each long stall that is not a failure.
  std::optional<std::string> TakeAlert(absl::Time now);

  // Returns whether ending the attempt without a checkpoint could lose steps.
  bool has_trained() const { return has_trained_; }
  bool is_failing() const { return root_cause_.has_value(); }
  bool has_succeeded() const { return std::ssize(successes_) == ranks(); }
  // The outcomes of the ranks that have finished without an error, by rank.
  const std::map<int, std::shared_ptr<const v1::Outcome>>& successes() const { return successes_; }
  // Returns what each rank has done in the last few seconds; empty until all have taken a step.
  std::vector<v1::RankActivity> RecentActivity() const;
  // Returns how far rank 0 is through the data; null unless it prepares data or runs inference.
  const v1::ReadProgress* reading() const;

 private:
  struct RankState {
    v1::RankStatus status;
    absl::Time when;
    // The rank's activity at two earlier times. `marked` is the time of the newer.
    v1::RankActivity older;
    v1::RankActivity newer;
    absl::Time marked;
  };

  bool IsOnGpus() const { return record_->train().plan().device() == v1::CUDA; }
  int ranks() const { return record_->attempt().workers_size(); }
  const v1::WorkerInfo& WorkerOf(int rank) const { return record_->attempt().workers(rank); }
  std::string NameOfRank(int rank) const;
  void Blame(Diagnosis diagnosis, absl::Time now);
  std::optional<Diagnosis> FindHang(const WorkerRegistry& workers, absl::Time now) const;
  std::string DescribeStall() const;

  const v1::JobRecord* record_;
  int64_t first_step_;
  bool has_trained_;
  absl::Time started_;

  std::map<int, std::shared_ptr<const v1::Outcome>> successes_;
  std::optional<Diagnosis> root_cause_;
  absl::Time failing_since_;
  bool has_all_records_ = false;

  std::map<int, RankState> statuses_;
  absl::Time moved_;  // When any rank last made progress.
  bool has_alerted_ = false;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_JOBS_ATTEMPT_WATCH_H_
