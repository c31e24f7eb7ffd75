#ifndef GRADMESH_COORDINATOR_SCHEDULING_WORKER_REGISTRY_H_
#define GRADMESH_COORDINATOR_SCHEDULING_WORKER_REGISTRY_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/scheduling/placement.h"

namespace gradmesh::coordinator {

// Returns `worker "NAME" on HOST`, for messages.
std::string NameOf(const v1::WorkerInfo& worker);

// Returns what the worker itself reports to keep it from working, as words that follow its name, or
// an empty string.
std::string FaultOf(const v1::WorkerInfo& worker);

// Knows which workers are alive, which slots and GPUs their processes hold, and which of them have
// been unreliable. A worker's id is new with each start of its process, while its name outlasts a
// restart. This class is part of the StateMachine, so it does no I/O and has no lock.
class WorkerRegistry {
 public:
  enum class Heartbeat {
    kStale,  // A newer report has overtaken this one, so it must be ignored.
    kKnown,
    kJoined,
  };

  // A worker is lost once it has been silent for `timeout` while another was heard. If none is, the
  // coordinator's own network is the likelier cause, and a job would have nowhere to go. Workers
  // then get at least 15 seconds, as they do to reconnect after the coordinator's restart.
  explicit WorkerRegistry(absl::Duration timeout) : timeout_(timeout) {}

  // Registers a worker that ran an attempt before the coordinator restarted. The worker gets a full
  // timeout to report.
  void Expect(const v1::WorkerInfo& info, absl::Time now);
  // Returns ALREADY_EXISTS if a new worker's host has the same name as a different host.
  absl::Status CheckNewcomer(const v1::WorkerInfo& info) const;
  Heartbeat Update(const v1::WorkerReport& report, absl::Time now);
  // Notes that the worker's connection has closed, as it does when the worker is killed. Unless the
  // worker reports again, it is lost a second later.
  void NoteHangUp(const std::string& id);
  void SetDrained(const std::string& name, bool is_drained);
  // Leaves `gap` out of every worker's timeout.
  void Postpone(absl::Duration gap);
  // Removes the workers that have left or are lost. Returns a message about each, by its id.
  std::map<std::string, std::string> TakeGone(absl::Time now);

  // Counts a failed attempt against the worker. Returns whether the worker is now set aside.
  bool RecordFailure(const std::string& id, int64_t job, absl::Time now);
  void ClearFailures(const std::string& id);

  bool empty() const { return workers_.empty(); }
  // The revision rises whenever a call changes what Capacity returns. Time alone does not raise it.
  int64_t revision() const { return revision_; }
  // Returns null unless the worker is alive and has reported to this coordinator.
  const v1::WorkerInfo* FindReported(const std::string& id) const;
  bool HasWorkerNamed(std::string_view name) const;
  // Returns the names of the workers that were lost in the last hour and have not come back.
  std::vector<std::string> Lost() const;
  // Returns whether the worker is shutting down, or an administrator has drained it.
  bool IsDraining(const std::string& id) const;
  bool HasReportedSince(const std::string& id, absl::Time time) const;
  // Returns whether the worker has missed several heartbeats, or is gone.
  bool IsSilent(const std::string& id, absl::Time now) const;
  // Returns whether a live worker still has processes of the job.
  bool HasProcessesOf(int64_t job, absl::Time now) const;

  // Returns what each worker has free, by name, beside the `running` attempts and the remaining
  // processes of ended ones. Jobs for which `counts` is false are treated as holding nothing.
  std::vector<FreeCapacity> Capacity(const std::vector<const v1::JobRecord*>& running,
                                     absl::Time now, absl::FunctionRef<bool(int64_t)> counts) const;

 private:
  // What the processes of one attempt hold on a worker.
  struct Usage {
    bool operator==(const Usage&) const = default;

    int slots = 0;
    std::vector<std::string> gpus;
  };
  // The key is a job's id and an attempt's number.
  using UsageByAttempt = std::map<std::pair<int64_t, int>, Usage>;

  struct Worker {
    v1::WorkerInfo info;
    absl::Time last_seen;
    bool has_reported = false;
    int64_t sequence = 0;
    UsageByAttempt usage;
    bool is_draining = false;
    bool has_left = false;
    bool has_hung_up = false;
    // The job of each attempt that has failed on this worker since its last success.
    std::multiset<int64_t> failed_jobs;
    absl::Time suspect_until = absl::InfinitePast();
    absl::Time set_aside_until = absl::InfinitePast();
  };

  // How often a worker has recently gone away.
  struct Absences {
    int count = 0;
    absl::Time last;
    bool is_lost = false;
  };

  // Shortens the wait for an expected worker whose name has come back with another id, as it does
  // when all daemons are restarted.
  void SuspectRestartOf(const v1::WorkerInfo& newcomer, absl::Time now);
  std::string WhyUnavailable(const Worker& worker, absl::Time now) const;

  const absl::Duration timeout_;
  absl::Time last_heard_none_ = absl::InfinitePast();
  int64_t revision_ = 0;
  std::map<std::string, Worker> workers_;  // By id.
  std::set<std::string> drained_;          // By name.
  // The ids of workers that have left cleanly. Their earlier reports may still arrive.
  std::map<std::string, absl::Time> departed_;
  std::map<std::string, Absences> absences_;  // By name.
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_SCHEDULING_WORKER_REGISTRY_H_
