#include "worker/daemon/supervisor.h"

#include <algorithm>
#include <set>

#include "common/base/gpu_id.h"
#include "common/base/status.h"
#include "common/storage/file_system.h"

namespace gradmesh::worker {
namespace {

constexpr absl::Duration kLongestWaitForOrders = absl::Seconds(20);
constexpr absl::Duration kLongestTick = absl::Milliseconds(200);

}  // namespace

bool Supervisor::Supervise(bool is_coordinator_away) {
  std::vector<std::string> unwanted;
  absl::ReleasableMutexLock lock(mutex_);
  const absl::Time now = absl::Now();
  clock_ += std::clamp(now - std::exchange(last_tick_, now), absl::ZeroDuration(), kLongestTick);
  for (auto& [key, attempt] : attempts_) {
    Launch(attempt);
    has_news_ |= attempt.Supervise(clock_);
    if (is_coordinator_away) {
      std::ranges::move(attempt.spool().DropOldShards(), std::back_inserter(unwanted));
    }
  }
  has_news_ |=
      std::erase_if(attempts_, [](const auto& entry) { return entry.second.IsGone(); }) > 0;
  const bool is_idle = attempts_.empty();
  lock.Release();
  for (const std::string& path : unwanted) LocalFileSystem().RemoveAll(path).IgnoreError();
  return is_idle;
}

void Supervisor::Drain() {
  const absl::MutexLock lock(mutex_);
  draining_ = has_news_ = true;
}

void Supervisor::Leave() {
  const absl::MutexLock lock(mutex_);
  leaving_ = has_news_ = true;
  for (auto& [key, attempt] : attempts_) attempt.Retire(clock_);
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

void Supervisor::Obey(const v1::Orders& orders) {
  const absl::MutexLock lock(mutex_);
  if (leaving_) return;
  std::set<Key> ordered;
  for (const v1::Assignment& assignment : orders.assignments()) {
    const Key key = KeyOf(assignment.task().attempt());
    ordered.insert(key);
    attempts_.try_emplace(key, assignment, interface_).first->second.Update(assignment);
  }
  for (auto& [key, attempt] : attempts_) {
    if (!ordered.contains(key)) attempt.Retire(clock_);
  }
}

v1::WorkerReport Supervisor::AwaitReport(absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&has_news_), timeout);
  has_news_ = false;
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
    if (attempt != nullptr && !attempt->is_retired()) {
      has_news_ |= attempt->spool().Acknowledge(entry);
    }
  }
}

absl::StatusOr<v1::WorkerMessage> Supervisor::Attach(const v1::RankMessage::Hello& hello) {
  const absl::MutexLock lock(mutex_);
  const auto is_decided = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return leaving_ || Find(hello.attempt()) != nullptr;
  };
  mutex_.AwaitWithTimeout(absl::Condition(&is_decided), kLongestWaitForOrders);
  Attempt* attempt = Find(hello.attempt());
  if (attempt == nullptr) return absl::NotFoundError("this worker has no orders for that attempt");
  v1::WorkerMessage first;
  *first.mutable_guidance() = attempt->guidance();
  v1::Task& task = *first.mutable_task();
  GM_ASSIGN_OR_RETURN(task, attempt->Attach(hello, clock_));
  // NCCL finds its fastest paths between GPUs that are visible. A part of a GPU has no such paths.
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
  has_news_ |= !message.records().empty() || !message.saved().empty() || message.has_outcome();
  return attempt->guidance();
}

void Supervisor::Detach(const v1::RankMessage::Hello& hello) {
  const absl::MutexLock lock(mutex_);
  if (Attempt* attempt = Find(hello.attempt())) attempt->Detach(hello.rank());
  has_news_ = true;
}

void Supervisor::AskFor(const v1::StartDaemonRequest& request) {
  const absl::MutexLock lock(mutex_);
  if (Attempt* attempt = Find(request.attempt())) attempt->AskFor(request.daemon());
  has_news_ = true;
}

void Supervisor::AwaitRetired(const v1::AttemptId& id) {
  const auto is_retired = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const Attempt* attempt = Find(id);
    return attempt == nullptr || attempt->is_retired();
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&is_retired));
}

// Without the lock, since a slow storage must not hold up heartbeats. Only this thread removes
// attempts.
void Supervisor::Launch(Attempt& attempt) {
  const std::optional<Command> command = attempt.TakeDueCommand(launcher_, clock_);
  if (!command) return;
  const std::string directory = attempt.task().directory();
  mutex_.unlock();
  const absl::Status made = LocalFileSystem().MakeDirectories(directory);
  absl::StatusOr<std::unique_ptr<Child>> child = made.ok() ? Child::Start(*command) : made;
  mutex_.lock();
  attempt.Launched(std::move(child));
}

Attempt* Supervisor::Find(const v1::AttemptId& attempt) {
  const auto found = attempts_.find(KeyOf(attempt));
  return found == attempts_.end() ? nullptr : &found->second;
}

}  // namespace gradmesh::worker
