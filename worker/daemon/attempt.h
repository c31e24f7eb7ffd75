#ifndef GRADMESH_WORKER_DAEMON_ATTEMPT_H_
#define GRADMESH_WORKER_DAEMON_ATTEMPT_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "worker/daemon/launch.h"
#include "worker/daemon/network.h"
#include "worker/daemon/spool.h"

namespace gradmesh::worker {

// One worker's part of an attempt: its processes, and what they have said. Not thread-safe. Its
// times are of a clock that stands still while the worker does.
class Attempt {
 public:
  Attempt(v1::Assignment assignment, Interface interface);

  const v1::Task& task() const { return assignment_.task(); }
  const v1::Guidance& guidance() const { return assignment_.guidance(); }
  int slots() const { return assignment_.ranks_size(); }
  bool is_retired() const { return retired_at_.has_value(); }
  Spool& spool() { return spool_; }

  // Takes what has changed in the orders.
  void Update(const v1::Assignment& assignment);
  // For this worker's mpirun.
  void AskFor(const v1::Daemon& daemon) { daemons_.push_back(daemon); }

  // Returns the rank's own task. FAILED_PRECONDITION unless the attempt is waiting for this rank.
  absl::StatusOr<v1::Task> Attach(const v1::RankMessage::Hello& hello, absl::Time now);
  void Receive(int rank, const v1::RankMessage& message, absl::Time now);
  // The rank's lease has ended.
  void Detach(int rank);

  // The coordinator no longer wants the attempt.
  void Retire(absl::Time now);

  // The command that starts ranks, once: when it is time. Launched takes the result.
  std::optional<Command> TakeDueCommand(const Launcher& launcher, absl::Time now);
  void Launched(absl::StatusOr<std::unique_ptr<Child>> launcher);
  // Watches and ends processes. Returns whether there is news for the coordinator.
  bool Supervise(absl::Time now);
  // Whether it is retired and has no process left.
  bool IsGone() const;

  v1::AttemptReport Report(absl::Time now) const;
  // The last of each rank, however old; none once it is retired.
  std::vector<v1::RankStatus> Statuses() const;

 private:
  struct Rank {
    std::unique_ptr<Process> process;
    std::optional<v1::RankStatus> status;
    absl::Time last_heard;
    std::optional<v1::Outcome> outcome;
  };

  // Once it is known.
  std::optional<absl::Status> ReachMpirun(absl::Time now);
  void WatchForStoppedLauncher(absl::Time now);
  void KillFrozenRanks(absl::Time now);
  void WatchLauncher(absl::Time now);
  void Fail(int rank, v1::Outcome::Blame blame, std::string_view message);
  void Finish(const v1::Outcome& outcome);

  v1::Assignment assignment_;
  const Interface interface_;
  std::map<int, Rank> ranks_;
  std::vector<int> finishing_order_;
  size_t announced_outcomes_ = 0;
  Spool spool_;
  std::vector<v1::Daemon> daemons_;

  // mpirun, or its daemon on this host, which first knocks at mpirun's.
  bool has_launched_ = false;
  std::unique_ptr<Knock> knock_;
  std::unique_ptr<Child> launcher_;
  absl::Time next_look_ = absl::InfinitePast();
  absl::Time last_seen_running_ = absl::InfiniteFuture();
  std::optional<absl::Time> retired_at_;
  bool asked_to_end_ = false;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_ATTEMPT_H_
