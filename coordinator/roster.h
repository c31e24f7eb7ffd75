#ifndef GRADMESH_COORDINATOR_ROSTER_H_
#define GRADMESH_COORDINATOR_ROSTER_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "coordinator/scheduler.h"

namespace gradmesh::coordinator {

// `worker "NAME" on HOST`
std::string NameOf(const v1::WorkerInfo& worker);

// The workers: which are there, what they hold, and how far they can be trusted. Part of the state
// machine, and as pure.
class Roster {
 public:
  enum class News { kOvertaken, kKnown, kJoined };

  explicit Roster(absl::Duration timeout) : timeout_(timeout) {}

  // One that an attempt had before a restart. It gets a full timeout to report.
  void Expect(const v1::WorkerInfo& info, absl::Time now);
  // ALREADY_EXISTS while its host cannot be told apart from another.
  absl::Status CheckNewcomer(const v1::WorkerInfo& info) const;
  News Hear(const v1::WorkerReport& report, absl::Time now);
  // Its connection has closed, as when it is killed. Unless it reports, it is soon lost.
  void NoteHangUp(const std::string& id);
  // By name, so that it outlasts a restart of the worker.
  void SetDrained(const std::string& name, bool is_drained);
  void Postpone(absl::Duration gap);
  // Forgets those that have left or are lost, and says of each what has happened.
  std::map<std::string, std::string> TakeGone(absl::Time now);

  // An attempt has failed there. Returns whether the worker is now set aside.
  bool Strike(const std::string& id, int64_t job, absl::Time now);
  void ClearStrikes(const std::string& id);

  bool empty() const { return workers_.empty(); }
  // Rises when the vacancies change, but for what time alone does to them.
  int64_t revision() const { return revision_; }
  bool HasWorkerNamed(std::string_view name) const;
  // The names of those that were lost lately, and are not back.
  std::vector<std::string> Lost() const;
  // It is stopping, or has been drained.
  bool IsDraining(const std::string& id) const;
  bool HasReportedSince(const std::string& id, absl::Time time) const;
  // It has missed several heartbeats, though it is not lost yet.
  bool IsSilent(const std::string& id, absl::Time now) const;
  // Whether a worker still has processes of the job.
  bool HasProcessesOf(int64_t job, absl::Time now) const;

  // What is left beside these attempts, and beside processes of ended ones. Only the jobs that
  // `count` hold anything.
  std::vector<Vacancy> Vacancies(const std::vector<const v1::JobRecord*>& running, absl::Time now,
                                 absl::FunctionRef<bool(int64_t)> counts) const;

 private:
  struct Holding {
    bool operator==(const Holding&) const = default;

    int slots = 0;
    std::vector<std::string> gpus;
  };
  // By job and attempt number.
  using Holdings = std::map<std::pair<int64_t, int>, Holding>;

  struct Worker {
    v1::WorkerInfo info;
    absl::Time last_seen;
    bool has_reported = false;
    int64_t sequence = 0;
    Holdings holdings;
    bool is_draining = false;
    bool has_left = false;
    bool has_hung_up = false;
    // The jobs of the attempts that have failed there in a row.
    std::multiset<int64_t> strikes;
    absl::Time doubtful_until = absl::InfinitePast();
    absl::Time set_aside_until = absl::InfinitePast();
  };

  struct Absences {
    int count = 0;
    absl::Time last;
    bool is_lost = false;
  };

  std::string WhyUnavailable(const Worker& worker, absl::Time now) const;

  const absl::Duration timeout_;
  int64_t revision_ = 0;
  std::map<std::string, Worker> workers_;
  std::set<std::string> drained_;
  // The ids of those that have said goodbye, whose earlier reports may still arrive.
  std::map<std::string, absl::Time> departed_;
  std::map<std::string, Absences> absences_;  // By name, which outlasts a restart.
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_ROSTER_H_
