#include "worker/daemon/supervisor.h"

#include <algorithm>
#include <set>
#include "common/job/job_file_system.h"

#include "common/base/gpu_id.h"
#include "common/base/status.h"
#include "common/storage/file_system.h"

namespace gradmesh::worker {
namespace {

constexpr absl::Duration kAssignmentsTimeout = absl::Seconds(20);
constexpr absl::Duration kMaxClockStep = absl::Milliseconds(200);

}  // namespace

bool Supervisor::Supervise(bool is_disconnected) {
  std::vector<std::string> unwanted;
  absl::ReleasableMutexLock lock(mutex_);
  const absl::Time now = absl::Now();
  clock_ += std::clamp(now - std::exchange(last_tick_, now), absl::ZeroDuration(), kMaxClockStep);
  for (auto& [key, attempt] : attempts_) {
    Launch(attempt);
    report_is_due_ |= attempt.Supervise(clock_);
    if (is_disconnected) {
      std::ranges::move(attempt.spool().DropOldShards(), std::back_inserter(unwanted));
    }
  }
  report_is_due_ |=
      std::erase_if(attempts_, [](const auto& entry) { return entry.second.HasTerminated(); }) > 0;
  const bool is_idle = attempts_.empty();
  lock.Release();
  for (const std::string& path : unwanted) LocalFileSystem().RemoveAll(path).IgnoreError();
  return is_idle;
}

void Supervisor::Drain() {
  const absl::MutexLock lock(mutex_);
  draining_ = report_is_due_ = true;
}

void Supervisor::Leave() {
  const absl::MutexLock lock(mutex_);
  leaving_ = report_is_due_ = true;
  for (auto& [key, attempt] : attempts_) attempt.Terminate(clock_);
}

void Supervisor::SetMetricsAddress(const std::string& address) {
  const absl::MutexLock lock(mutex_);
  metrics_address_ = address;
}

void Supervisor::ForEachAttempt(absl::FunctionRef<void(const Attempt&)> read) {
  const absl::MutexLock lock(mutex_);
  for (const auto& [key, attempt] : attempts_) read(attempt);
}

void Supervisor::SetInterface(const Interface& interface) {
  const absl::MutexLock lock(mutex_);
  interface_ = interface;
}

void Supervisor::ApplyAssignments(const v1::AssignmentSet& assigned) {
  const absl::MutexLock lock(mutex_);
  if (leaving_) return;
  std::set<Key> ordered;
  for (const v1::Assignment& assignment : assigned.assignments()) {
    const Key key = KeyOf(assignment.task().attempt());
    ordered.insert(key);
    v1::Assignment own = assignment;
    own.mutable_task()->set_log_directory(logs_.LocalPathOf(own.task().directory()));
    own.mutable_task()->set_local_cache(JoinPath(launcher_.scratch_directory, "cache"));
    own.mutable_task()->set_local_cache_limit(50'000'000'000);
    attempts_.try_emplace(key, std::move(own), interface_).first->second.Update(assignment);
  }
  for (auto& [key, attempt] : attempts_) {
    if (!ordered.contains(key)) attempt.Terminate(clock_);
  }
}

v1::WorkerReport Supervisor::AwaitReport(absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&report_is_due_), timeout);
  report_is_due_ = false;
  v1::WorkerReport report;
  *report.mutable_worker() = info_;
  gpus_.Describe(*report.mutable_worker());
  report.mutable_worker()->set_address(interface_.address);
  const std::string host = interface_.address.empty() ? "127.0.0.1" : interface_.address;
  const bool is_everywhere =
      metrics_address_.starts_with("0.0.0.0:") || metrics_address_.starts_with("[::]:");
  report.mutable_worker()->set_metrics_address(
      is_everywhere ? host + metrics_address_.substr(metrics_address_.rfind(':'))
                    : metrics_address_);
  report.set_sequence(++reports_);
  report.set_draining(draining_);
  report.set_leaving(leaving_);
  for (const auto& [key, attempt] : attempts_) *report.add_attempts() = attempt.Report(clock_);
  return report;
}

void Supervisor::Acknowledge(const v1::ReportReceipt& receipt) {
  const absl::MutexLock lock(mutex_);
  for (const v1::ReportReceipt::Entry& entry : receipt.stored()) {
    Attempt* attempt = Find(entry.attempt());
    if (attempt != nullptr && !attempt->is_terminating()) {
      report_is_due_ |= attempt->spool().Acknowledge(entry);
    }
  }
}

absl::StatusOr<v1::WorkerMessage> Supervisor::Attach(const v1::RankMessage::Hello& hello) {
  const absl::MutexLock lock(mutex_);
  const auto is_decided = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return leaving_ || Find(hello.attempt()) != nullptr;
  };
  mutex_.AwaitWithTimeout(absl::Condition(&is_decided), kAssignmentsTimeout);
  Attempt* attempt = Find(hello.attempt());
  if (attempt == nullptr) {
    return absl::NotFoundError("the coordinator has not assigned that attempt to this worker");
  }
  v1::WorkerMessage first;
  *first.mutable_guidance() = attempt->guidance();
  v1::Task& task = *first.mutable_task();
  GM_ASSIGN_OR_RETURN(task, attempt->Attach(hello, clock_));
  // NCCL uses peer-to-peer transfers only between visible GPUs, so a rank also gets to see the
  // worker's other GPUs. A MIG slice or a share of a GPU has no such transfers.
  if (task.gpus().empty() || !IsWholeGpu(task.gpus(0))) return first;
  for (const v1::Gpu& gpu : info_.gpus()) {
    if (gpu.uuid() != task.gpus(0) && IsWholeGpu(gpu.uuid())) task.add_gpus(gpu.uuid());
  }
  return first;
}

v1::Guidance Supervisor::Receive(const v1::RankMessage::Hello& hello,
                                 const v1::RankMessage& message) {
  const absl::MutexLock lock(mutex_);
  Attempt* attempt = Find(hello.attempt());
  if (attempt == nullptr) return {};
  attempt->Receive(hello.rank(), message, clock_);
  report_is_due_ |= !message.records().empty() || !message.saved().empty() || message.has_outcome();
  return attempt->guidance();
}

void Supervisor::Detach(const v1::RankMessage::Hello& hello) {
  const absl::MutexLock lock(mutex_);
  if (Attempt* attempt = Find(hello.attempt())) attempt->Detach(hello.rank());
  report_is_due_ = true;
}

void Supervisor::RequestDaemon(const v1::StartDaemonRequest& request) {
  const absl::MutexLock lock(mutex_);
  if (Attempt* attempt = Find(request.attempt())) attempt->RequestDaemon(request.daemon());
  report_is_due_ = true;
}

void Supervisor::AwaitTermination(const v1::AttemptId& id) {
  const auto is_terminating = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const Attempt* attempt = Find(id);
    return attempt == nullptr || attempt->is_terminating();
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&is_terminating));
}

// Releases the lock while it starts the process, because slow storage must not delay heartbeats.
// `attempt` stays valid, because only this thread removes attempts.
void Supervisor::Launch(Attempt& attempt) {
  const std::optional<Command> command = attempt.TakeLaunchCommand(launcher_, clock_);
  if (!command) return;
  const std::string directory = attempt.task().log_directory();
  const auto files = GuardMounts(AnyFileSystem(), MarkersOf(attempt.task().access()));
  mutex_.unlock();
  const absl::Status made = files->MakeDirectories(directory);
  absl::StatusOr<std::unique_ptr<Child>> child = made.ok() ? Child::Start(*command) : made;
  mutex_.lock();
  attempt.SetLaunchResult(std::move(child));
}

Attempt* Supervisor::Find(const v1::AttemptId& attempt) {
  const auto found = attempts_.find(KeyOf(attempt));
  return found == attempts_.end() ? nullptr : &found->second;
}

}  // namespace gradmesh::worker
