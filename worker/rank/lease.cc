#include "worker/rank/lease.h"

#include <unistd.h>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/rpc/rpc.h"

namespace gradmesh::rank {
namespace {

constexpr absl::Duration kFlushInterval = absl::Milliseconds(100);

}  // namespace

absl::StatusOr<std::unique_ptr<Lease>> Lease::Acquire(const std::string& worker_address,
                                                      const v1::AttemptId& attempt, int rank) {
  std::unique_ptr<Lease> lease(new Lease);
  lease->stub_ = v1::Lease::NewStub(Connect(worker_address));
  lease->stream_ = lease->stub_->Hold(&lease->context_);
  v1::RankMessage first;
  *first.mutable_hello()->mutable_attempt() = attempt;
  first.mutable_hello()->set_rank(rank);
  first.mutable_hello()->set_pid(getpid());
  if (!lease->stream_->Write(first) || !lease->stream_->Read(&lease->task_)) {
    return absl::UnavailableError(absl::StrCat("the worker at ", worker_address, " gave no task: ",
                                               lease->stream_->Finish().error_message()));
  }
  lease->watcher_ = std::jthread([self = lease.get()] {
    for (v1::Task ignored; self->stream_->Read(&ignored);) {
    }
    if (self->finishing_) return;
    LOG(WARNING) << "stopping, because the worker has ended the lease";
    _exit(EXIT_FAILURE);
  });
  return lease;
}

void Lease::Report(const v1::Record& record) {
  *pending_.add_records() = record;
  if (absl::Now() - last_flush_ >= kFlushInterval) Flush();
}

void Lease::Finish(const v1::Outcome& outcome) {
  finishing_ = true;
  *pending_.mutable_outcome() = outcome;
  Flush();
  watcher_.join();
}

void Lease::Flush() {
  stream_->Write(pending_);
  pending_.Clear();
  last_flush_ = absl::Now();
}

}  // namespace gradmesh::rank
