#include "worker/daemon/supervisor.h"

#include <set>

#include "absl/time/clock.h"
#include "common/base/status.h"

namespace gradmesh::worker {
namespace {

constexpr absl::Duration kLongestWaitForOrders = absl::Seconds(20);

}  // namespace

bool Supervisor::Supervise() {
  const absl::MutexLock lock(mutex_);
  for (auto& [key, attempt] : attempts_) has_news_ |= attempt.Supervise(launcher_, absl::Now());
  has_news_ |=
      std::erase_if(attempts_, [](const auto& entry) { return entry.second.IsGone(); }) > 0;
  return leaving_ && attempts_.empty();
}

void Supervisor::Leave() {
  const absl::MutexLock lock(mutex_);
  leaving_ = has_news_ = true;
  for (auto& [key, attempt] : attempts_) attempt.Retire(absl::Now());
}

void Supervisor::Obey(const v1::Orders& orders) {
  const absl::MutexLock lock(mutex_);
  if (leaving_) return;
  std::set<Key> ordered;
  for (const v1::Assignment& assignment : orders.assignments()) {
    const Key key = KeyOf(assignment.task().attempt());
    ordered.insert(key);
    attempts_.try_emplace(key, assignment, info_.name());
  }
  for (auto& [key, attempt] : attempts_) {
    if (!ordered.contains(key)) attempt.Retire(absl::Now());
  }
}

v1::WorkerReport Supervisor::AwaitReport(absl::Duration timeout) {
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&has_news_), timeout);
  has_news_ = false;
  v1::WorkerReport report;
  *report.mutable_worker() = info_;
  gpus_.Describe(*report.mutable_worker());
  report.set_leaving(leaving_);
  for (const auto& [key, attempt] : attempts_) *report.add_attempts() = attempt.Report();
  return report;
}

void Supervisor::Acknowledge(const v1::ReportReceipt& receipt) {
  const absl::MutexLock lock(mutex_);
  for (const v1::ReportReceipt::Entry& entry : receipt.stored()) {
    if (Attempt* attempt = Find(entry.attempt())) {
      attempt->Acknowledge(entry.records());
      has_news_ |= attempt->has_records();
    }
  }
}

absl::StatusOr<v1::Task> Supervisor::Attach(const v1::RankMessage::Hello& hello) {
  const absl::MutexLock lock(mutex_);
  const auto is_decided = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return leaving_ || Find(hello.attempt()) != nullptr;
  };
  mutex_.AwaitWithTimeout(absl::Condition(&is_decided), kLongestWaitForOrders);
  Attempt* attempt = Find(hello.attempt());
  if (attempt == nullptr) return absl::NotFoundError("this worker has no orders for that attempt");
  GM_RETURN_IF_ERROR(attempt->Attach(hello));
  v1::Task task = attempt->task();
  if (const std::string own = attempt->GpuOf(hello.rank()); !own.empty()) {
    // NCCL finds its fastest paths between GPUs that are visible.
    task.add_gpus(own);
    for (const v1::Gpu& gpu : info_.gpus()) {
      if (gpu.uuid() != own) task.add_gpus(gpu.uuid());
    }
  }
  return task;
}

void Supervisor::Receive(const v1::RankMessage::Hello& hello, const v1::RankMessage& message) {
  const absl::MutexLock lock(mutex_);
  if (Attempt* attempt = Find(hello.attempt())) attempt->Receive(hello.rank(), message);
  has_news_ = true;
}

void Supervisor::AwaitRetired(const v1::RankMessage::Hello& hello) {
  const auto is_retired = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const Attempt* attempt = Find(hello.attempt());
    return attempt == nullptr || attempt->is_retired();
  };
  const absl::MutexLock lock(mutex_, absl::Condition(&is_retired));
}

void Supervisor::Detach(const v1::RankMessage::Hello& hello) {
  const absl::MutexLock lock(mutex_);
  if (Attempt* attempt = Find(hello.attempt())) attempt->Detach(hello.rank());
  has_news_ = true;
}

Attempt* Supervisor::Find(const v1::AttemptId& attempt) {
  const auto found = attempts_.find(KeyOf(attempt));
  return found == attempts_.end() ? nullptr : &found->second;
}

}  // namespace gradmesh::worker
