#include "worker/lease/lease.h"

#include <unistd.h>

#include "absl/log/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/system/process/host.h"
#include "common/system/rpc/rpc.h"
#include "worker/comm/comm_progress.h"

namespace gradmesh {
namespace {

constexpr absl::Duration kHeartbeat = absl::Milliseconds(100);

}  // namespace

absl::StatusOr<std::unique_ptr<Lease>> Lease::Acquire(const std::string& worker_address,
                                                      const v1::AttemptId& attempt, int rank) {
  std::unique_ptr<Lease> lease(new Lease);
  lease->stub_ = v1::Lease::NewStub(Connect({worker_address}));
  lease->stream_ = lease->stub_->Hold(&lease->context_);
  v1::RankMessage first;
  *first.mutable_hello()->mutable_attempt() = attempt;
  first.mutable_hello()->set_rank(rank);
  first.mutable_hello()->set_pid(getpid());
  v1::WorkerMessage answer;
  if (!lease->stream_->Write(first) || !lease->stream_->Read(&answer)) {
    return absl::UnavailableError(absl::StrCat("the worker at ", worker_address, " gave no task: ",
                                               lease->stream_->Finish().error_message()));
  }
  lease->task_ = std::move(*answer.mutable_task());
  const absl::MutexLock lock(lease->mutex_);
  lease->status_.set_rank(rank);
  lease->guidance_ = answer.guidance();
  lease->listener_ = std::jthread(&Lease::KeepListening, lease.get());
  lease->sender_ = std::jthread(&Lease::KeepSending, lease.get());
  return lease;
}

void Lease::Report(const v1::Record& record) {
  const absl::MutexLock lock(mutex_);
  *pending_.add_records() = record;
}

void Lease::Report(const v1::SavedShard& shard) {
  const absl::MutexLock lock(mutex_);
  *pending_.add_saved() = shard;
  is_urgent_ = true;
}

void Lease::Report(const v1::RankActivity& activity) {
  const absl::MutexLock lock(mutex_);
  *status_.mutable_activity() = activity;
}

void Lease::Report(const v1::ReadProgress& progress) {
  const absl::MutexLock lock(mutex_);
  *status_.mutable_reading() = progress;
}

void Lease::SetPhase(v1::RankStatus::Phase phase, int64_t step) {
  const absl::MutexLock lock(mutex_);
  // A stopping worker waits for a checkpoint only if it knows that its ranks have started.
  is_urgent_ |= status_.phase() == v1::RankStatus::STARTING;
  status_.set_phase(phase);
  status_.set_step(step);
}

void Lease::Warn(std::string_view warning) {
  LOG(WARNING) << Printable(warning);
  const absl::MutexLock lock(mutex_);
  status_.set_warning(Printable(warning));
}

v1::Guidance Lease::guidance() const {
  const absl::MutexLock lock(mutex_);
  return guidance_;
}

void Lease::Finish(const v1::Outcome& outcome) {
  finishing_ = true;
  {
    const absl::MutexLock lock(mutex_);
    *pending_.mutable_outcome() = outcome;
    is_urgent_ = true;
  }
  listener_.join();
}

void Lease::KeepListening() {
  for (v1::WorkerMessage message; stream_->Read(&message);) {
    const absl::MutexLock lock(mutex_);
    guidance_ = message.guidance();
  }
  if (finishing_) return;
  LOG(WARNING) << "stopping, because the worker has ended the lease";
  _exit(EXIT_FAILURE);
}

void Lease::KeepSending() {
  v1::RankMessage message;
  do {
    {
      const absl::MutexLock lock(mutex_);
      mutex_.AwaitWithTimeout(absl::Condition(&is_urgent_), kHeartbeat);
      is_urgent_ = false;
      message = std::exchange(pending_, {});
      *message.mutable_status() = status_;
    }
    const comm::CommProgress::Snapshot progress = comm::CommProgress::Get().Read();
    v1::RankStatus& status = *message.mutable_status();
    if (status.has_activity()) status.mutable_activity()->set_memory_bytes(ResidentMemory());
    status.set_collectives(progress.collectives);
    status.set_transfers(progress.transfers);
    status.set_is_waiting(progress.is_waiting);
    if (progress.is_waiting && progress.awaited_rank >= 0) {
      status.set_awaited_rank(progress.awaited_rank);
    }
  } while (stream_->Write(message) && !message.has_outcome());
}

}  // namespace gradmesh
