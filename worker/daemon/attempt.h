#ifndef GRADMESH_WORKER_DAEMON_ATTEMPT_H_
#define GRADMESH_WORKER_DAEMON_ATTEMPT_H_

#include <cstdint>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "worker/daemon/freeze_detector.h"
#include "worker/daemon/launch.h"
#include "worker/daemon/network.h"
#include "worker/daemon/spool.h"

namespace gradmesh::worker {

// One worker's part of an attempt: the launcher process (mpirun, or Open MPI's daemon), the local
// ranks, and the statuses, records and outcomes that those ranks have sent.
//
// The class is not thread-safe. Every `now` must come from the Supervisor's clock, which does not
// advance while the worker is suspended. The methods run under the lock that the worker's heartbeat
// needs, so none may wait for a process or for the storage.
class Attempt {
 public:
  Attempt(v1::Assignment assignment, Interface interface);

  const v1::Task& task() const { return assignment_.task(); }
  const v1::Guidance& guidance() const { return assignment_.guidance(); }
  int slots() const { return assignment_.ranks_size(); }
  bool is_terminating() const { return terminating_since_.has_value(); }
  Spool& spool() { return spool_; }

  // Copies the fields that can change while an attempt runs from a newer assignment.
  void Update(const v1::Assignment& assignment);
  // Adds to later reports a request of this worker's mpirun for a daemon on another host.
  void RequestDaemon(const v1::Daemon& daemon) { daemons_.push_back(daemon); }

  // Registers a rank that has opened its lease, and returns the task with that rank's GPU and
  // network interface. Fails with FAILED_PRECONDITION unless the attempt expects this rank.
  absl::StatusOr<v1::Task> Attach(const v1::RankMessage::Hello& hello, absl::Time now);
  void Receive(int rank, const v1::RankMessage& message, absl::Time now);
  // Records that the rank's lease broke. A rank that has sent no outcome counts as crashed.
  void Detach(int rank);

  // Begins to end the attempt. Ranks that have not succeeded are killed at once, and Supervise ends
  // the remaining processes after a grace period.
  void Terminate(absl::Time now);

  // Returns the command that starts the ranks, at most once, as soon as it can run. The caller
  // starts it and passes the result to SetLaunchResult.
  std::optional<Command> TakeLaunchCommand(const Launcher& launcher, absl::Time now);
  void SetLaunchResult(absl::StatusOr<std::unique_ptr<Child>> launcher);
  // Detects frozen and exited processes, and kills those that must go. Returns whether a rank has
  // got an outcome since the last call.
  bool Supervise(absl::Time now);
  // Returns whether Terminate has been called and every process has exited.
  bool HasTerminated() const;

  v1::AttemptReport Report(absl::Time now) const;
  // Returns the latest status of each rank, however old, or nothing after Terminate.
  std::vector<v1::RankStatus> Statuses() const;

 private:
  struct Rank {
    // These three are set once the rank has opened its lease.
    std::unique_ptr<Process> process;
    pid_t pid = 0;
    std::optional<FreezeDetector> freeze_detector;
    std::optional<v1::RankStatus> status;
    absl::Time last_heard;
    std::optional<v1::Outcome> outcome;
  };

  // How the launcher has ended, and the end of its log, which another thread reads.
  struct LauncherExit {
    std::string description;
    absl::Time when;
    std::future<std::string> log_tail;
  };

  // Returns whether this host can connect to mpirun, or nullopt while that is still unknown.
  std::optional<absl::Status> ProbeMpirunPort(absl::Time now);
  void WatchForStoppedLauncher(absl::Time now);
  void KillFrozenRanks(absl::Time now);
  void WatchLauncher(absl::Time now);
  void FailUnstartedRanks(absl::Time now);
  absl::Duration hang_timeout() const;
  void Fail(int rank, v1::Outcome::Blame blame, std::string_view message);
  void Finish(const v1::Outcome& outcome);

  v1::Assignment assignment_;
  const Interface interface_;
  std::map<int, Rank> ranks_;
  std::vector<int> finishing_order_;
  size_t announced_outcomes_ = 0;
  Spool spool_;
  std::vector<v1::Daemon> daemons_;

  // The launcher is mpirun on the first host. On any other host it is Open MPI's daemon, which
  // starts only after the probe has reached mpirun's port.
  bool has_launched_ = false;
  std::unique_ptr<PortProbe> port_probe_;
  std::unique_ptr<Child> launcher_;
  std::optional<LauncherExit> launcher_exit_;
  absl::Time next_launcher_check_ = absl::InfinitePast();
  absl::Time last_seen_running_ = absl::InfiniteFuture();
  std::optional<absl::Time> terminating_since_;
  bool sent_sigterm_ = false;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_ATTEMPT_H_
