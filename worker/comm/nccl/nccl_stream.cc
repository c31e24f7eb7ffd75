#include "worker/comm/nccl/nccl_stream.h"

#include <cstring>
#include <thread>

#include "absl/time/clock.h"
#include "common/base/status.h"

namespace gradmesh::comm {
namespace {

// Most waits are short, and a sleep would add its own length to them.
constexpr absl::Duration kSpin = absl::Milliseconds(2);
constexpr absl::Duration kNap = absl::Microseconds(100);

absl::StatusOr<bool> IsIdle(cudaStream_t stream) {
  const cudaError_t state = cudaStreamQuery(stream);
  if (state == cudaErrorNotReady) {
    // "Not ready" is cleared, or the next launch would be blamed for it.
    cudaGetLastError();
    return false;
  }
  GM_RETURN_IF_ERROR(CheckCuda(state, "cudaStreamQuery"));
  return true;
}

}  // namespace

absl::StatusOr<std::shared_ptr<NcclStream>> NcclStream::Create(absl::Duration timeout) {
  std::shared_ptr<NcclStream> nccl(new NcclStream(timeout));
  // Peers wait for a collective, so its kernels get priority over this rank's own computing.
  int least = 0;
  int greatest = 0;
  GM_RETURN_IF_ERROR(CheckCuda(cudaDeviceGetStreamPriorityRange(&least, &greatest),
                               "cudaDeviceGetStreamPriorityRange"));
  GM_RETURN_IF_ERROR(
      CheckCuda(cudaStreamCreateWithPriority(&nccl->stream_, cudaStreamNonBlocking, greatest),
                "cudaStreamCreateWithPriority"));
  return nccl;
}

NcclStream::~NcclStream() {
  if (stream_ != nullptr) cudaStreamDestroy(stream_);
}

absl::StatusOr<ncclComm_t> NcclStream::Open(const NcclId& id, int rank, int size) {
  ncclUniqueId unique_id;
  static_assert(sizeof unique_id == sizeof id);
  std::memcpy(&unique_id, id.data(), sizeof id);
  ncclComm_t comm = nullptr;
  GM_RETURN_IF_ERROR(Call([&] { return ncclCommInitRank(&comm, size, unique_id, rank); }));
  return comms_.emplace_back(comm);
}

absl::StatusOr<ncclComm_t> NcclStream::Split(ncclComm_t parent, int group) {
  // NCCL may deadlock if the parent has an operation outstanding.
  GM_RETURN_IF_ERROR(AwaitIdle());
  ncclComm_t comm = nullptr;
  // Ranks with equal keys keep their order.
  GM_RETURN_IF_ERROR(Call([&] { return ncclCommSplit(parent, group, /*key=*/0, &comm, nullptr); }));
  return comms_.emplace_back(comm);
}

absl::Status NcclStream::Close(ncclComm_t comm) {
  GM_RETURN_IF_ERROR(AwaitIdle());
  GM_RETURN_IF_ERROR(Call([&] { return ncclCommFinalize(comm); }));
  std::erase(comms_, comm);
  return Call([&] { return ncclCommDestroy(comm); });
}

absl::Status NcclStream::Run(Stream after, absl::FunctionRef<ncclResult_t()> post) {
  GM_RETURN_IF_ERROR(status_);
  return KeepFirstError(Post(static_cast<cudaStream_t>(after.handle), post));
}

absl::Status NcclStream::Join(Stream stream) {
  if (!status_.ok() || last_ == nullptr) return status_;
  return KeepFirstError(
      CheckCuda(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream.handle), last_, 0),
                "cudaStreamWaitEvent"));
}

absl::Status NcclStream::Await(absl::FunctionRef<absl::StatusOr<bool>()> is_done) {
  GM_RETURN_IF_ERROR(status_);
  const absl::Time start = absl::Now();
  const auto poll = [&]() -> absl::Status {
    while (true) {
      GM_ASSIGN_OR_RETURN(const bool done, is_done());
      // Errors are checked even when the work is done, because a failed operation may end with
      // wrong results.
      for (ncclComm_t comm : comms_) {
        ncclResult_t state = ncclSuccess;
        GM_RETURN_IF_ERROR(CheckNccl(ncclCommGetAsyncError(comm, &state)));
        GM_RETURN_IF_ERROR(CheckNccl(state));
      }
      if (done) return absl::OkStatus();
      const absl::Duration waited = absl::Now() - start;
      if (waited > timeout_) {
        return absl::DeadlineExceededError(
            absl::StrCat("gave up waiting for the GPU and the other ranks after ",
                         absl::FormatDuration(timeout_)));
      }
      waited < kSpin ? std::this_thread::yield() : absl::SleepFor(kNap);
    }
  };
  return KeepFirstError(poll());
}

absl::Status NcclStream::Call(absl::FunctionRef<ncclResult_t()> calls) {
  GM_RETURN_IF_ERROR(status_);
  const CommProgress::Wait wait("wait for NCCL");
  return KeepFirstError(CheckNccl(calls()));
}

absl::Status NcclStream::AwaitIdle() {
  return Await([&] { return IsIdle(stream_); });
}

absl::Status NcclStream::Post(cudaStream_t after, absl::FunctionRef<ncclResult_t()> post) {
  GM_ASSIGN_OR_RETURN(cudaEvent_t can_begin, pending_.Mark(after));
  GM_RETURN_IF_ERROR(CheckCuda(cudaStreamWaitEvent(stream_, can_begin, 0), "cudaStreamWaitEvent"));
  GM_RETURN_IF_ERROR(Call([&] {
    if (const ncclResult_t started = ncclGroupStart(); started != ncclSuccess) return started;
    const ncclResult_t posted = post();
    const ncclResult_t ended = ncclGroupEnd();
    return posted != ncclSuccess ? posted : ended;
  }));
  GM_ASSIGN_OR_RETURN(last_, pending_.Mark(stream_));
  pending_.Add(can_begin, last_);
  return absl::OkStatus();
}

absl::Status NcclStream::CheckNccl(ncclResult_t result) const {
  if (result == ncclSuccess) return absl::OkStatus();
  const std::string message =
      absl::StrCat("NCCL failed: ", ncclGetErrorString(result), ". ", ncclGetLastError(nullptr));
  // A kernel's fault makes every later CUDA call fail, so it is the cause and NCCL's error is its
  // echo. NCCL keeps only its latest warning, which may not name that fault.
  GM_RETURN_IF_ERROR(IsIdle(stream_).status());
  return absl::AbortedError(message);
}

absl::Status NcclStream::KeepFirstError(const absl::Status& status) {
  status_.Update(status);
  return status_;
}

}  // namespace gradmesh::comm
