#ifndef GRADMESH_COORDINATOR_JOBS_JOB_TABLE_H_
#define GRADMESH_COORDINATOR_JOBS_JOB_TABLE_H_

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/effects.h"
#include "coordinator/jobs/save_tracker.h"
#include "coordinator/scheduling/scheduler.h"

namespace gradmesh::coordinator {

// How long a client is kept waiting for the database or a job's folder before it is told that they
// are slow.
inline constexpr absl::Duration kStoragePatience = absl::Seconds(2);

// Owns the record of every job, and is the only place where a job's state changes. It keeps the
// Scheduler's queue in step with those states, and asks for changed records to be saved.
class JobTable {
 public:
  // A job that is being written to the storage and is not in the table yet.
  struct Submission {
    std::string owner;
    std::string request_id;
    std::vector<std::string> inputs;  // See InputsOf.
  };
  using SubmissionHandle = std::list<Submission>::const_iterator;
  using Accounts = google::protobuf::RepeatedPtrField<std::string>;

  JobTable(SaveTracker& saves, Scheduler& scheduler, Effects& effects, const absl::Time& now)
      : saves_(saves), scheduler_(scheduler), effects_(effects), now_(now) {}

  // Between these two calls, the job counts towards its owner's limit, claims its request id, and
  // keeps the jobs that it starts from from being deleted.
  SubmissionHandle BeginSubmission(const v1::JobRecord& record);
  void EndSubmission(SubmissionHandle handle) { submissions_.erase(handle); }
  // Takes a record that the database already has. It stays at the same address until Remove.
  v1::JobRecord& Add(v1::JobRecord record);
  // Takes out a job that has ended. Returns FAILED_PRECONDITION if it has not, or if another job is
  // still to start from its files, and UNAVAILABLE while the storage lacks its last changes.
  absl::StatusOr<v1::JobRecord> Remove(int64_t id);

  // The records have no Program; see JobSnapshot.
  const std::map<int64_t, v1::JobRecord>& records() const { return records_; }
  v1::JobRecord& at(int64_t id) { return records_.at(id); }
  // Returns NOT_FOUND if there is no such job.
  absl::StatusOr<const v1::JobRecord*> Find(int64_t id) const;
  // Also returns FAILED_PRECONDITION if the job has ended.
  absl::StatusOr<v1::JobRecord*> FindUnended(int64_t id);
  // Returns the owner's job with this request id, or null.
  const v1::JobRecord* FindRequested(const std::string& owner, const std::string& request_id) const;
  bool IsBeingSubmitted(const std::string& owner, const std::string& request_id) const;
  int64_t CountUnended(const std::string& owner) const;
  std::shared_ptr<const v1::Program> ProgramOf(int64_t id) const;
  // Returns the job as it is to be stored.
  JobSnapshot Snapshot(int64_t id) const;

  // Sets who else may read a job. An account loses its access at once, but gains it only once that
  // is stored. Returns UNAVAILABLE while an earlier call for the job is neither stored nor
  // withdrawn.
  absl::Status Share(int64_t id, const Accounts& accounts);
  bool IsBeingShared(int64_t id) const { return unstored_shares_.contains(id); }
  // Gives up the access that an unstored Share was to grant. What it has revoked stays revoked.
  void WithdrawShare(int64_t id);

  // Whoever changes a record directly calls this, so that it is saved. Returns the revision.
  int64_t MarkChanged(int64_t id) { return saves_.MarkChanged(id); }
  // Changes the state and logs that. `detail` follows the reason in the log only.
  void SetState(v1::JobRecord& record, v1::Job::State state, std::string_view reason,
                std::string_view detail = "");
  // Ends a job that has no running attempt.
  void End(v1::JobRecord& record, v1::Job::State state, std::string_view reason);
  void SetProgram(int64_t id, std::shared_ptr<const v1::Program> program);
  // Drops the job's prepared data and Program.
  void ClearTraining(v1::JobRecord& record);
  // Adds a line to the job's log, or to the coordinator's alone if `id` is 0.
  void Log(int64_t id, std::string text) { effects_.events.push_back({id, std::move(text)}); }
  // Adds a warning to the job and its log. Repeats of the same text are dropped.
  void Warn(int64_t id, const std::string& warning);
  // Adds a step or an evaluation to the job's progress.
  void AddProgress(int64_t id, const v1::Record& record);

  // These two take the answers to Effects::saves and Effects::finalizations.
  void Saved(bool succeeded);
  void Finalized(int64_t id);
  // Returns whether an ended job still waits for the database or for its last files. A database
  // that gives errors is not waited for.
  bool IsFinalizing(int64_t id) const { return endings_.contains(id) && !saves_.is_failing(); }
  // Acts as IsFinalizing, but also waits for a database that gives errors.
  bool HasLastWrites(int64_t id) const { return endings_.contains(id); }
  // Notes that a client has been answered although its request is not stored yet.
  void NoteUnstoredRequest(int64_t id) { unstored_requests_[id] = saves_.revision(); }

  // Adjusts a copy of a job so that it promises no more than the storage has. A job shows as
  // succeeded or failed only once it is finalized, and an unstored request adds a warning.
  void MatchStorage(v1::Job& job) const;
  // Returns the state that MatchStorage would show.
  v1::Job::State ShownState(const v1::Job& job) const;

 private:
  // An ended job that is not finalized yet.
  struct Ending {
    // What clients still see, unless they may see the end at once.
    std::optional<std::pair<v1::Job::State, std::string>> shown;
    int open_finalizations = 0;
  };

  struct UnstoredShare {
    Accounts accounts;
    int64_t revision;
  };

  SaveTracker& saves_;
  Scheduler& scheduler_;
  Effects& effects_;
  const absl::Time& now_;

  std::map<int64_t, v1::JobRecord> records_;
  std::map<int64_t, std::shared_ptr<const v1::Program>> programs_;
  std::list<Submission> submissions_;
  std::map<std::string, int64_t> unended_;                            // By owner.
  std::map<std::pair<std::string, std::string>, int64_t> requested_;  // By owner and request id.
  std::map<int64_t, Ending> endings_;
  std::map<int64_t, UnstoredShare> unstored_shares_;
  std::map<int64_t, int64_t> unstored_requests_;  // The revision that each job waits for.
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_JOBS_JOB_TABLE_H_
