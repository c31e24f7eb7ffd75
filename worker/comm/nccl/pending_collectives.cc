#include "worker/comm/nccl/pending_collectives.h"

#include "common/base/status.h"

namespace gradmesh::comm {
namespace {

bool HasPassed(cudaEvent_t event) {
  const cudaError_t state = cudaEventQuery(event);
  // "Not ready" is cleared, or the next launch would be blamed for it.
  if (state == cudaErrorNotReady) cudaGetLastError();
  return state == cudaSuccess;
}

}  // namespace

absl::Status CheckCuda(cudaError_t code, std::string_view call) {
  if (code == cudaSuccess) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(call, " failed: ", cudaGetErrorString(code)));
}

PendingCollectives::PendingCollectives() {
  CommProgress::Get().Watch(this, [this](CommProgress::Snapshot& snapshot) {
    const absl::MutexLock lock(mutex_);
    DropEnded();
    if (exchanges_.empty()) return;
    snapshot.is_waiting = HasPassed(exchanges_.front().can_begin);
    snapshot.awaited_rank = -1;
  });
}

PendingCollectives::~PendingCollectives() {
  CommProgress::Get().Forget(this);
  for (cudaEvent_t event : all_) cudaEventDestroy(event);
}

absl::StatusOr<cudaEvent_t> PendingCollectives::Mark(cudaStream_t stream) {
  const absl::MutexLock lock(mutex_);
  if (spare_.empty()) DropEnded();
  cudaEvent_t event = nullptr;
  if (spare_.empty()) {
    GM_RETURN_IF_ERROR(CheckCuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
                                 "cudaEventCreateWithFlags"));
    all_.push_back(event);
  } else {
    event = spare_.back();
    spare_.pop_back();
  }
  GM_RETURN_IF_ERROR(CheckCuda(cudaEventRecord(event, stream), "cudaEventRecord"));
  return event;
}

void PendingCollectives::Add(cudaEvent_t can_begin, cudaEvent_t has_ended) {
  const absl::MutexLock lock(mutex_);
  exchanges_.push_back({can_begin, has_ended});
}

void PendingCollectives::DropEnded() {
  for (; !exchanges_.empty() && HasPassed(exchanges_.front().has_ended); exchanges_.pop_front()) {
    spare_.insert(spare_.end(), {exchanges_.front().can_begin, exchanges_.front().has_ended});
    CommProgress::Get().AddTransfers(1);
  }
}

}  // namespace gradmesh::comm
