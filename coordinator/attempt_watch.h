#ifndef GRADMESH_COORDINATOR_ATTEMPT_WATCH_H_
#define GRADMESH_COORDINATOR_ATTEMPT_WATCH_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/restart_causes.h"
#include "coordinator/roster.h"

namespace gradmesh::coordinator {

// What the workers have said of one attempt, and what follows from it. Nothing here is stored:
// after a restart, they say it again. Part of the state machine, and as pure.
class AttemptWatch {
 public:
  struct Verdict {
    v1::Failure failure;
    v1::Outcome::Blame blame = v1::Outcome::HOST;
    std::string worker_id;  // Empty if no one worker is to blame.
    std::string_view cause = cause::kRankError;
  };

  // One that was running before a restart is `adopted`. `record` must outlive it.
  AttemptWatch(const v1::JobRecord& record, bool adopted, absl::Time now)
      : record_(&record),
        first_step_(record.job().progress().last_step().step()),
        has_trained_(adopted),
        started_(now),
        moved_(now) {}

  // Returns the warnings that are new.
  std::vector<std::string> Hear(const std::string& worker_id, const v1::AttemptReport& report,
                                absl::Time now);
  void NoteLoss(const std::string& worker_id, const std::string& what, absl::Time now);
  void Postpone(absl::Duration gap);

  // The first cause, once the attempt has failed and that is known.
  std::optional<Verdict> Judge(const Roster& roster, absl::Time now) const;
  // Once for each stall that is not a failure.
  std::optional<std::string> TakeAlert(absl::Time now);

  // Whether ending it now would lose anything.
  bool has_trained() const { return has_trained_; }
  bool is_failing() const { return first_cause_.has_value(); }
  // For each rank, what it has done in the last few seconds; empty until all have taken a step.
  std::vector<v1::RankActivity> RecentActivity() const;
  // That of rank 0; null unless it is on a pass over data.
  const v1::ReadProgress* reading() const;
  // By rank.
  const std::map<int, v1::Outcome>& successes() const { return successes_; }
  // That for a host, once mpirun has asked for it.
  const v1::Daemon* DaemonFor(const std::string& address) const;

  size_t daemon_count() const { return daemons_.size(); }

  // By step: the shards of each checkpoint that all ranks have saved or failed to.
  std::map<int64_t, std::vector<const v1::SavedShard*>> ReadyDrafts() const;
  void Settle(int64_t step);
  int64_t settled_step() const { return settled_step_; }

 private:
  bool IsOnGpus() const { return record_->train().plan().device() == v1::CUDA; }
  int ranks() const { return record_->attempt().workers_size(); }
  const v1::WorkerInfo& WorkerOf(int rank) const { return record_->attempt().workers(rank); }
  std::string NameOfRank(int rank) const;
  void Blame(Verdict verdict, absl::Time now);
  std::optional<Verdict> FindHang(const Roster& roster, absl::Time now) const;
  std::string DescribeStall() const;

  const v1::JobRecord* record_;
  int64_t first_step_;
  bool has_trained_;
  absl::Time started_;

  std::map<int, v1::Outcome> successes_;
  std::optional<Verdict> first_cause_;
  absl::Time failing_since_;
  bool has_all_records_ = false;

  struct Heard {
    v1::RankStatus status;
    absl::Time when;
    // Its activity at two earlier times, of which the newer is `marked`.
    v1::RankActivity older;
    v1::RankActivity newer;
    absl::Time marked;
  };
  std::map<int, Heard> statuses_;
  absl::Time moved_;
  bool has_alerted_ = false;

  std::map<std::string, v1::Daemon> daemons_;
  std::map<int64_t, std::map<int, v1::SavedShard>> drafts_;
  int64_t settled_step_ = 0;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_ATTEMPT_WATCH_H_
