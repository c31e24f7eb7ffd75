#include "worker/daemon/attempt.h"

#include <algorithm>
#include <csignal>
#include <thread>

#include "absl/log/log.h"
#include "common/base/text.h"
#include "common/job/failure.h"
#include "common/storage/job_files.h"

namespace gradmesh::worker {
namespace {

// mpirun exits by itself soon after its ranks, and only then removes its shared memory.
constexpr absl::Duration kGraceBeforeTerm = absl::Milliseconds(500);
constexpr absl::Duration kGraceBeforeKill = absl::Seconds(2);
constexpr absl::Duration kMaxStatusAge = absl::Seconds(1);
constexpr absl::Duration kLauncherCheckInterval = absl::Milliseconds(500);
constexpr absl::Duration kLongestLogWait = absl::Seconds(5);

// The thread is detached, because storage that hangs may never let it end.
std::future<std::string> ReadLogTailInBackground(std::string path) {
  std::packaged_task<std::string()> read([path = std::move(path)] { return LogTail(path); });
  std::future<std::string> tail = read.get_future();
  std::thread(std::move(read)).detach();
  return tail;
}

}  // namespace

Attempt::Attempt(v1::Assignment assignment, Interface interface)
    : assignment_(std::move(assignment)), interface_(std::move(interface)), spool_(task()) {
  for (const int rank : assignment_.ranks()) ranks_[rank];
}

void Attempt::Update(const v1::Assignment& assignment) {
  *assignment_.mutable_guidance() = assignment.guidance();
  if (assignment.has_daemon()) *assignment_.mutable_daemon() = assignment.daemon();
}

absl::StatusOr<v1::Task> Attempt::Attach(const v1::RankMessage::Hello& hello, absl::Time now) {
  const auto found = ranks_.find(hello.rank());
  if (is_terminating() || found == ranks_.end() || found->second.process != nullptr) {
    return absl::FailedPreconditionError("the attempt has ended, or does not expect this rank");
  }
  GM_ASSIGN_OR_RETURN(found->second.process, Process::Open(hello.pid()));
  found->second.pid = hello.pid();
  found->second.freeze_detector.emplace(hang_timeout(), !assignment_.gpus().empty());
  found->second.last_heard = now;
  v1::Task own = task();
  const auto position = static_cast<int>(std::distance(ranks_.begin(), found));
  if (!assignment_.gpus().empty()) own.add_gpus(assignment_.gpus(position));
  if (!assignment_.launching_host().empty()) own.set_interface(interface_.name);
  return own;
}

void Attempt::Receive(int rank, const v1::RankMessage& message, absl::Time now) {
  ranks_.at(rank).last_heard = now;
  ranks_.at(rank).status = message.status();
  spool_.Add(message);
  if (message.has_outcome()) Finish(message.outcome());
}

void Attempt::Detach(int rank) {
  Fail(rank, v1::Outcome::DEATH,
       "the process died without reporting an error. It crashed or was killed, perhaps because the "
       "host ran out of memory; see " +
           job_files::RankLog(task().directory(), rank));
}

void Attempt::Terminate(absl::Time now) {
  if (is_terminating()) return;
  terminating_since_ = now;
  has_launched_ = true;
  for (const auto& [number, rank] : ranks_) {
    const bool exits_by_itself = rank.outcome && !rank.outcome->has_failure();
    if (rank.process != nullptr && !exits_by_itself) rank.process->Signal(SIGKILL);
  }
}

std::optional<Command> Attempt::TakeLaunchCommand(const Launcher& launcher, absl::Time now) {
  if (has_launched_ || (assignment_.rank_addresses().empty() && !assignment_.has_daemon())) {
    return std::nullopt;
  }
  const std::optional<absl::Status> reached =
      assignment_.has_daemon() ? ProbeMpirunPort(now) : absl::OkStatus();
  if (!reached) return std::nullopt;
  has_launched_ = true;
  port_probe_.reset();
  if (const absl::Status ready = reached->ok() ? launcher.CheckBindShim() : *reached; !ready.ok()) {
    SetLaunchResult(ready);
    return std::nullopt;
  }
  LOG(INFO) << "job " << task().attempt().job() << ": starting "
            << (task().has_prepare() ? "data preparation" : Counted(slots(), "rank"))
            << ", with logs in " << task().directory();
  return assignment_.has_daemon() ? launcher.DaemonFor(assignment_, interface_.name)
                                  : launcher.CommandFor(assignment_, interface_.name);
}

void Attempt::SetLaunchResult(absl::StatusOr<std::unique_ptr<Child>> launcher) {
  if (launcher.ok()) {
    launcher_ = *std::move(launcher);
  } else {
    Fail(assignment_.ranks(0), v1::Outcome::HOST,
         absl::StrCat("the process could not start: ", launcher.status().message()));
  }
}

bool Attempt::Supervise(absl::Time now) {
  KillFrozenRanks(now);
  WatchForStoppedLauncher(now);
  WatchLauncher(now);
  FailUnstartedRanks(now);
  return std::exchange(announced_outcomes_, finishing_order_.size()) < finishing_order_.size();
}

bool Attempt::HasTerminated() const {
  return is_terminating() && launcher_ == nullptr &&
         std::ranges::all_of(ranks_, [](const auto& entry) {
           const auto& process = entry.second.process;
           return process == nullptr || process->AwaitEnd(absl::ZeroDuration());
         });
}

v1::AttemptReport Attempt::Report(absl::Time now) const {
  v1::AttemptReport report;
  *report.mutable_attempt() = task().attempt();
  report.set_slots(slots());
  *report.mutable_gpus() = assignment_.gpus();
  if (is_terminating()) return report;
  for (const auto& [number, rank] : ranks_) {
    if (rank.status && now - rank.last_heard < kMaxStatusAge) *report.add_statuses() = *rank.status;
  }
  report.mutable_daemons()->Assign(daemons_.begin(), daemons_.end());
  if (!spool_.Fill(report)) return report;
  for (const int rank : finishing_order_) *report.add_outcomes() = *ranks_.at(rank).outcome;
  return report;
}

std::vector<v1::RankStatus> Attempt::Statuses() const {
  std::vector<v1::RankStatus> statuses;
  for (const auto& [number, rank] : ranks_) {
    if (rank.status && !is_terminating()) statuses.push_back(*rank.status);
  }
  return statuses;
}

// Without this probe, Open MPI would retry for minutes and then fail without naming the cause.
std::optional<absl::Status> Attempt::ProbeMpirunPort(absl::Time now) {
  if (port_probe_ == nullptr) {
    GM_ASSIGN_OR_RETURN(const Rendezvous rendezvous, CheckDaemon(assignment_.daemon()));
    port_probe_ = std::make_unique<PortProbe>(rendezvous.address, rendezvous.port, now);
  }
  const std::optional<absl::Status> reached = port_probe_->Result(now);
  if (!reached) return std::nullopt;
  return Annotate(absl::StrCat("its host (", interface_.address, ") cannot reach ",
                               assignment_.launching_host(),
                               "; give the workers an --interface on a network that they share"),
                  *reached);
}

// A rank sends no heartbeats before it has its lease, so only the process state tells a frozen rank
// from one that is slow to start. This check waits a little longer than KillFrozenRanks, whose
// message can name the rank.
void Attempt::WatchForStoppedLauncher(absl::Time now) {
  if (launcher_ == nullptr || is_terminating() || now < next_launcher_check_) return;
  next_launcher_check_ = now + kLauncherCheckInterval;
  if (last_seen_running_ > now || !launcher_->HasStoppedDescendant()) last_seen_running_ = now;
  if (now - last_seen_running_ <= FreezeTimeout(hang_timeout()) + 2 * kLauncherCheckInterval) {
    return;
  }
  Fail(assignment_.ranks(0), v1::Outcome::DEATH,
       "its MPI launcher, or a process that the launcher started, is frozen (stopped by a signal "
       "or a debugger)");
}

// A frozen rank can neither notice that its lease is gone nor handle SIGTERM, so it gets SIGKILL.
void Attempt::KillFrozenRanks(absl::Time now) {
  for (auto& [number, rank] : ranks_) {
    if (rank.process == nullptr || rank.outcome) continue;
    const std::optional<std::string> evidence = rank.freeze_detector->Check(
        rank.last_heard, now, [pid = rank.pid] { return SampleProcess(pid); });
    if (!evidence) continue;
    rank.process->Signal(SIGKILL);
    Fail(number, v1::Outcome::HOST,
         absl::StrCat("the process is frozen, and was killed: ", *evidence,
                      "; a larger recovery.hang_timeout allows it more time"));
  }
}

void Attempt::WatchLauncher(absl::Time now) {
  if (is_terminating() && now - *terminating_since_ > kGraceBeforeKill) {
    // The launcher is reaped only once it has ended, since it may be stuck in the kernel.
    if (launcher_ != nullptr) launcher_->process().Signal(SIGKILL);
    for (const auto& [number, rank] : ranks_) {
      if (rank.process != nullptr) rank.process->Signal(SIGKILL);
    }
  }
  if (launcher_ == nullptr) return;
  const std::optional<std::string> ending = launcher_->ExitDescription();
  if (!ending) {
    if (is_terminating() && now - *terminating_since_ > kGraceBeforeTerm &&
        !std::exchange(sent_sigterm_, true)) {
      launcher_->process().Signal(SIGTERM);
    }
    return;
  }
  launcher_.reset();
  if (is_terminating()) return;
  launcher_exit_ = LauncherExit{*ending, now,
                                ReadLogTailInBackground(job_files::LauncherLog(
                                    task().log_directory(), assignment_.ranks(0)))};
}

void Attempt::FailUnstartedRanks(absl::Time now) {
  if (!launcher_exit_) return;
  std::future<std::string>& tail = launcher_exit_->log_tail;
  const bool has_tail = tail.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  if (!has_tail && now - launcher_exit_->when < kLongestLogWait) return;
  const std::string message =
      absl::StrCat("the process could not start: its launcher ", launcher_exit_->description, ". ",
                   has_tail ? tail.get() : "");
  launcher_exit_.reset();
  // A rank that opened its lease gets its outcome through that lease. The others never started.
  for (const auto& [number, rank] : ranks_) {
    if (rank.process == nullptr) Fail(number, v1::Outcome::DEATH, message);
  }
}

absl::Duration Attempt::hang_timeout() const {
  return absl::Seconds(task().spec().recovery().hang_timeout());
}

void Attempt::Fail(int rank, v1::Outcome::Blame blame, std::string_view message) {
  v1::Outcome outcome;
  outcome.set_rank(rank);
  outcome.set_blame(blame);
  *outcome.mutable_failure() = ToFailure(absl::AbortedError(message));
  Finish(outcome);
}

void Attempt::Finish(const v1::Outcome& outcome) {
  Rank& rank = ranks_.at(outcome.rank());
  if (rank.outcome) return;
  rank.outcome = outcome;
  finishing_order_.push_back(outcome.rank());
}

}  // namespace gradmesh::worker
