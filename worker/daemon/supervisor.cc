#include "worker/daemon/supervisor.h"

#include <algorithm>
#include <climits>
#include <set>

#include "common/base/gpu_id.h"
#include "common/base/status.h"
#include "common/job/job_file_system.h"
#include "common/storage/file_system.h"
#include "worker/daemon/report_budget.h"

namespace gradmesh::worker {
namespace {

// A rank may ask for its task while the worker is still fetching that.
constexpr absl::Duration kAssignmentsTimeout = absl::Minutes(1);
constexpr absl::Duration kMaxClockStep = absl::Milliseconds(200);
constexpr absl::Duration kBetweenHealthChecks = absl::Seconds(1);
// A draining worker leaves it to the coordinator for this long to stop the ranks, because the job
// then shows why they stop.
constexpr absl::Duration kCoordinatorsTurn = absl::Seconds(2);
// The coordinator acts on an outcome at once, so the handover and the logs should be there first.
constexpr absl::Duration kLongestOutcomeDelay = absl::Seconds(1);
// A report is also the heartbeat, so it stays far below gRPC's limit.
constexpr size_t kReportBudget = 8'000'000;

bool IsPending(const AttemptFiles::IsDone& write) { return write != nullptr && !*write; }

}  // namespace

bool Supervisor::Supervise(bool is_disconnected) {
  std::vector<std::string> unwanted;
  absl::ReleasableMutexLock lock(mutex_);
  const absl::Time now = absl::Now();
  clock_ += std::clamp(now - std::exchange(last_tick_, now), absl::ZeroDuration(), kMaxClockStep);
  stops_ranks_ |=
      draining_since_ && (is_disconnected || clock_ - *draining_since_ > kCoordinatorsTurn);
  for (auto& [key, entry] : attempts_) {
    Launch(entry);
    report_is_due_ |= entry.attempt.Supervise(clock_);
    WindUp(entry, is_disconnected);
    if (is_disconnected) {
      std::ranges::move(entry.attempt.spool().DropOldShards(), std::back_inserter(unwanted));
    }
  }
  for (auto next = attempts_.begin(); next != attempts_.end();) {
    const auto current = next++;
    if (!current->second.attempt.HasTerminated()) continue;
    writes_.push_back(files_.RetireLogs(current->second.attempt.task()));
    attempts_.erase(current);
    report_is_due_ = true;
  }
  std::erase_if(writes_, std::not_fn(IsPending));
  const bool is_idle = attempts_.empty();
  const bool checks_health = clock_ >= next_health_check_ && !leaving_;
  if (checks_health) next_health_check_ = clock_ + kBetweenHealthChecks;
  lock.Release();
  for (const std::string& path : unwanted) LocalFileSystem().RemoveAll(path).IgnoreError();
  if (checks_health) health_.Check();
  return is_idle;
}

void Supervisor::Drain() {
  const absl::MutexLock lock(mutex_);
  draining_since_ = clock_;
  report_is_due_ = true;
}

bool Supervisor::HasUnsavedWork() {
  const absl::MutexLock lock(mutex_);
  return std::ranges::any_of(attempts_, [](const auto& each) {
    const Entry& entry = each.second;
    return entry.has_started && !entry.attempt.task().spec().has_apply() &&
           !entry.attempt.is_terminating() &&
           (!entry.HasEnded() || entry.has_new_shards || IsPending(entry.handover));
  });
}

void Supervisor::Leave() {
  const absl::MutexLock lock(mutex_);
  leaving_ = report_is_due_ = true;
  for (auto& [key, entry] : attempts_) {
    HandOver(entry);
    entry.attempt.Terminate(clock_);
  }
}

bool Supervisor::IsWriting() {
  const absl::MutexLock lock(mutex_);
  return std::ranges::any_of(writes_, IsPending);
}

void Supervisor::SetMetricsAddress(const std::string& address) {
  const absl::MutexLock lock(mutex_);
  metrics_address_ = address;
}

void Supervisor::ForEachAttempt(absl::FunctionRef<void(const Attempt&)> read) {
  const absl::MutexLock lock(mutex_);
  for (const auto& [key, entry] : attempts_) read(entry.attempt);
}

void Supervisor::SetInterface(const Interface& interface) {
  const absl::MutexLock lock(mutex_);
  interface_ = interface;
}

bool Supervisor::HasAttempts() {
  const absl::MutexLock lock(mutex_);
  return !attempts_.empty();
}

std::vector<v1::Assignment> Supervisor::ApplyAssignments(const v1::AssignmentSet& assigned) {
  const absl::MutexLock lock(mutex_);
  if (leaving_) return {};
  std::vector<v1::Assignment> unknown;
  std::set<Key> ordered;
  for (const v1::Assignment& assignment : assigned.assignments()) {
    ordered.insert(KeyOf(assignment.task().attempt()));
    if (Entry* entry = Find(assignment.task().attempt())) {
      entry->attempt.Update(assignment);
    } else {
      unknown.push_back(assignment);
    }
  }
  for (auto& [key, entry] : attempts_) {
    if (!ordered.contains(key)) entry.attempt.Terminate(clock_);
  }
  return unknown;
}

void Supervisor::Start(v1::Assignment assignment) {
  health_.Check();  // The scratch folder may have gone since the last check.
  files_.Prepare(*assignment.mutable_task());
  const Key key = KeyOf(assignment.task().attempt());
  const absl::MutexLock lock(mutex_);
  if (!leaving_) attempts_.try_emplace(key, std::move(assignment), interface_);
}

v1::WorkerReport Supervisor::AwaitReport(absl::Duration timeout) {
  absl::ReleasableMutexLock lock(mutex_);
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
  report.set_draining(draining_since_.has_value());
  report.set_leaving(leaving_);
  for (const auto& [key, entry] : attempts_) {
    v1::AttemptReport& attempt = *report.add_attempts() = entry.attempt.Report(clock_);
    if (entry.outcomes_held_until) attempt.clear_outcomes();
  }
  lock.Release();
  for (v1::AttemptReport& attempt : *report.mutable_attempts()) ExplainFailures(attempt);
  report.mutable_worker()->set_problem(health_.problem());
  FitToBudget(report, kReportBudget);
  return report;
}

void Supervisor::Acknowledge(const v1::ReportReceipt& receipt) {
  const absl::MutexLock lock(mutex_);
  for (const v1::ReportReceipt::Entry& stored : receipt.stored()) {
    Entry* entry = Find(stored.attempt());
    if (entry != nullptr && !entry->attempt.is_terminating()) {
      report_is_due_ |= entry->attempt.spool().Acknowledge(stored);
    }
  }
}

absl::StatusOr<v1::WorkerMessage> Supervisor::Attach(const v1::RankMessage::Hello& hello) {
  const absl::MutexLock lock(mutex_);
  const auto is_decided = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return leaving_ || Find(hello.attempt()) != nullptr;
  };
  mutex_.AwaitWithTimeout(absl::Condition(&is_decided), kAssignmentsTimeout);
  Entry* entry = Find(hello.attempt());
  if (entry == nullptr) {
    return absl::NotFoundError("the coordinator has not assigned that attempt to this worker");
  }
  v1::WorkerMessage first;
  *first.mutable_guidance() = GuidanceFor(entry->attempt);
  v1::Task& task = *first.mutable_task();
  GM_ASSIGN_OR_RETURN(task, entry->attempt.Attach(hello, clock_));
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
  Entry* entry = Find(hello.attempt());
  if (entry == nullptr) return {};
  entry->attempt.Receive(hello.rank(), message, clock_);
  entry->has_started |= message.status().phase() != v1::RankStatus::STARTING;
  entry->has_new_shards |= !message.saved().empty();
  if (message.has_outcome()) {
    entry->has_failed |= message.outcome().has_failure();
    entry->succeeded_ranks += message.outcome().has_failure() ? 0 : 1;
    entry->was_stopped |= message.outcome().trained().was_stopped();
    WindUp(*entry, /*is_disconnected=*/false);
  }
  report_is_due_ |= !message.records().empty() || !message.saved().empty() || message.has_outcome();
  return GuidanceFor(entry->attempt);
}

void Supervisor::Detach(const v1::RankMessage::Hello& hello) {
  const absl::MutexLock lock(mutex_);
  if (Entry* entry = Find(hello.attempt())) {
    entry->attempt.Detach(hello.rank());
    entry->has_failed = true;
    WindUp(*entry, /*is_disconnected=*/false);
  }
  report_is_due_ = true;
}

void Supervisor::RequestDaemon(const v1::StartDaemonRequest& request) {
  const absl::MutexLock lock(mutex_);
  if (Entry* entry = Find(request.attempt())) entry->attempt.RequestDaemon(request.daemon());
  report_is_due_ = true;
}

void Supervisor::AwaitTermination(const v1::AttemptId& id) {
  const auto is_terminating = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const Entry* entry = Find(id);
    return entry == nullptr || entry->attempt.is_terminating();
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&is_terminating));
}

v1::Guidance Supervisor::GuidanceFor(const Attempt& attempt) const {
  v1::Guidance guidance = attempt.guidance();
  if (stops_ranks_ && !attempt.task().spec().has_apply()) guidance.set_stop(true);
  return guidance;
}

// Releases the lock while it starts the process, because slow storage must not delay heartbeats.
// `entry` stays valid, because only this thread removes attempts.
void Supervisor::Launch(Entry& entry) {
  const std::optional<Command> command = entry.attempt.TakeLaunchCommand(launcher_, clock_);
  if (!command) return;
  const std::string directory = entry.attempt.task().log_directory();
  const Markers markers = MarkersOf(entry.attempt.task().access());
  mutex_.unlock();
  const auto files = GuardMounts(AnyFileSystem(), markers);
  const absl::Status made = files->MakeDirectories(directory);
  absl::StatusOr<std::unique_ptr<Child>> child = made.ok() ? Child::Start(*command) : made;
  // The storage may also have gone just before the launcher's log was opened.
  const absl::Status storage = made.ok() && !child.ok() ? files->Exists(directory).status() : made;
  if (IsOutage(storage)) child = storage;
  mutex_.lock();
  entry.met_outage_at_launch = IsOutage(storage);
  entry.attempt.SetLaunchResult(std::move(child));
}

void Supervisor::WindUp(Entry& entry, bool is_disconnected) {
  if (!entry.HasEnded() || entry.attempt.is_terminating()) return;
  // Ranks may have stopped because another worker is exiting. If the coordinator goes too, it will
  // need every worker's shards, although this worker sees nothing wrong.
  if (entry.was_stopped || is_disconnected) HandOver(entry);
  if (entry.log_upload == nullptr) {
    entry.log_upload = files_.UploadLogs(entry.attempt.task());
    entry.outcomes_held_until = clock_ + kLongestOutcomeDelay;
  }
  const bool is_writing = IsPending(entry.handover) || IsPending(entry.log_upload);
  if (entry.outcomes_held_until && (!is_writing || clock_ > *entry.outcomes_held_until)) {
    entry.outcomes_held_until.reset();
    report_is_due_ = true;
  }
}

void Supervisor::HandOver(Entry& entry) {
  // Two writes at once could end in either order.
  if (!entry.has_new_shards || entry.attempt.is_terminating() || IsPending(entry.handover)) return;
  entry.has_new_shards = false;
  v1::AttemptReport report;
  *report.mutable_attempt() = entry.attempt.task().attempt();
  entry.attempt.spool().Fill(report, /*most_records=*/INT_MAX);
  if (report.saved().empty()) return;
  entry.handover =
      AttemptFiles::HandOver(entry.attempt.task(), entry.first_rank, std::move(report));
  writes_.push_back(entry.handover);
}

void Supervisor::ExplainFailures(v1::AttemptReport& report) {
  for (v1::Outcome& outcome : *report.mutable_outcomes()) {
    if (!outcome.has_failure() || outcome.blame() > v1::Outcome::HOST) continue;
    const absl::MutexLock lock(mutex_);
    Entry* entry = Find(report.attempt());
    if (entry != nullptr && !entry->host_cause) {
      mutex_.unlock();
      std::string cause = health_.ExplainFailure(outcome.failure().message());
      mutex_.lock();
      entry = Find(report.attempt());
      if (entry != nullptr) entry->host_cause = std::move(cause);
    }
    if (entry == nullptr) return;
    const std::string cause = entry->host_cause.value_or("");
    std::string& message = *outcome.mutable_failure()->mutable_message();
    if (entry->met_outage_at_launch) {
      outcome.set_blame(v1::Outcome::STORAGE);
    } else if (!cause.empty() && entry->has_started) {
      // The host's problem seldom ends a running rank, so it must not hide another rank's cause.
      absl::StrAppend(&message, ". Also, on that host ", cause);
    } else if (!cause.empty()) {
      outcome.set_blame(v1::Outcome::HOST);
      message = absl::StrCat(cause, ". As a result, ", message);
    }
  }
}

Supervisor::Entry* Supervisor::Find(const v1::AttemptId& attempt) {
  const auto found = attempts_.find(KeyOf(attempt));
  return found == attempts_.end() ? nullptr : &found->second;
}

}  // namespace gradmesh::worker
