#ifndef GRADMESH_COORDINATOR_STATE_MACHINE_H_
#define GRADMESH_COORDINATOR_STATE_MACHINE_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/scheduler.h"
#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::coordinator {

// What its owner must do after the state has changed.
struct Effects {
  struct Event {
    int64_t job;  // 0 for one of the cluster.
    std::string text;
  };

  // Must be stored before any worker sees new orders.
  std::set<int64_t> changed_jobs;
  std::vector<Event> events;
  // Attempts whose model must be published. The answer comes back through Conclude.
  std::vector<v1::AttemptId> finished;
};

// All the coordinator's decisions. It has no clock, socket, file or thread: events and the time go
// in, and effects come out.
class StateMachine {
 public:
  struct Options {
    absl::Duration worker_timeout = absl::Seconds(15);
    std::string cache_directory;
    // The first worker to join is all there will be, so a job that does not fit it fails.
    bool has_one_worker = false;
  };

  explicit StateMachine(Options options) : options_(std::move(options)) {}

  // Takes a job that is new, or comes from the store. The workers of an attempt that was running
  // get a full timeout to report.
  void Admit(v1::JobRecord record, absl::Time now);
  // NOT_FOUND, or FAILED_PRECONDITION if the job has succeeded or failed.
  absl::Status Cancel(int64_t id, absl::Time now);
  // Takes all of a report but its records.
  void Report(const v1::WorkerReport& report, absl::Time now);
  void AddProgress(int64_t id, const v1::Record& record);
  // Ends the job of an attempt that is still current, in success or failure.
  void Conclude(const v1::AttemptId& attempt, const absl::Status& status, absl::Time now);
  // Notices lost workers and starts what can start. Call it after events, and every so often.
  void Advance(absl::Time now);

  Effects TakeEffects() { return std::exchange(effects_, {}); }

  const std::map<int64_t, v1::JobRecord>& jobs() const { return jobs_; }
  absl::StatusOr<const v1::JobRecord*> Find(int64_t id) const;
  bool IsCurrent(const v1::AttemptId& attempt) const;
  std::vector<Vacancy> Vacancies() const;
  // Changes whenever OrdersFor does.
  uint64_t OrdersRevision(const std::string& worker_id) const;
  v1::Orders OrdersFor(const std::string& worker_id) const;

 private:
  struct Worker {
    v1::WorkerInfo info;
    absl::Time last_seen;
    bool has_reported = false;
    // By job and attempt number. An attempt that has ended keeps its slots until its ranks are
    // gone.
    std::map<std::pair<int64_t, int>, int> reported_slots;
    std::set<std::string> reported_gpus;
  };

  // The first failure of an attempt, while the job waits a moment for the rest of the story.
  struct Failing {
    v1::Outcome first;
    absl::Time since;
    bool has_all_records = false;
  };

  void TakeOutcome(v1::JobRecord& record, const v1::Outcome& outcome, absl::Time now);
  absl::Status TakePrepared(v1::JobRecord& record, const v1::Prepared& prepared, absl::Time now);
  void NoteIfFinished(const v1::JobRecord& record);
  bool IsStoryComplete(const v1::JobRecord& record, const Failing& failing, absl::Time now) const;
  void RemoveWorker(const std::string& id, std::string_view why, absl::Time now);
  void Schedule(absl::Time now);
  absl::Status CheckCanEverRun(const v1::Job& job) const;
  absl::Status Start(v1::JobRecord& record, const Placement& placement);
  void Warn(v1::Job& job, const std::string& warning);
  void Fail(v1::JobRecord& record, const absl::Status& status, absl::Time now);
  void End(v1::JobRecord& record, v1::Job::State state, std::string_view reason, absl::Time now);
  void SetState(v1::JobRecord& record, v1::Job::State state, std::string_view reason);

  const Options options_;
  std::map<int64_t, v1::JobRecord> jobs_;
  std::set<int64_t> queued_;
  std::set<int64_t> running_;  // Those with an attempt.
  std::map<std::string, Worker> workers_;
  std::map<int64_t, Failing> failing_;
  Effects effects_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_STATE_MACHINE_H_
