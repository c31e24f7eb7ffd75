#include "worker/comm/nccl/lane.h"

#include <cstring>
#include <thread>

#include "absl/time/clock.h"
#include "common/base/status.h"

namespace gradmesh::comm {
namespace {

// Most waits are short, and a sleep would add its own length to them.
constexpr absl::Duration kSpin = absl::Milliseconds(2);
constexpr absl::Duration kNap = absl::Microseconds(100);

bool IsError(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

absl::Status CheckNccl(ncclComm_t comm, ncclResult_t result) {
  if (!IsError(result)) return absl::OkStatus();
  return absl::AbortedError(
      absl::StrCat("NCCL failed: ", ncclGetErrorString(result), ". ", ncclGetLastError(comm)));
}

absl::StatusOr<bool> IsInProgress(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  GM_RETURN_IF_ERROR(CheckNccl(comm, ncclCommGetAsyncError(comm, &state)));
  GM_RETURN_IF_ERROR(CheckNccl(comm, state));
  return state == ncclInProgress;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Lane>> Lane::Create(absl::Duration patience) {
  std::shared_ptr<Lane> lane(new Lane(patience));
  // Peers wait for an exchange, so its kernels go ahead of this rank's own computing.
  int least = 0;
  int greatest = 0;
  GM_RETURN_IF_ERROR(CheckCuda(cudaDeviceGetStreamPriorityRange(&least, &greatest),
                               "cudaDeviceGetStreamPriorityRange"));
  GM_RETURN_IF_ERROR(
      CheckCuda(cudaStreamCreateWithPriority(&lane->stream_, cudaStreamNonBlocking, greatest),
                "cudaStreamCreateWithPriority"));
  return lane;
}

Lane::~Lane() {
  if (stream_ != nullptr) cudaStreamDestroy(stream_);
}

absl::StatusOr<ncclComm_t> Lane::Open(const NcclId& id, int rank, int size) {
  GM_RETURN_IF_ERROR(status_);
  ncclUniqueId unique_id;
  static_assert(sizeof unique_id == sizeof id);
  std::memcpy(&unique_id, id.data(), sizeof id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  const ncclResult_t result = ncclCommInitRankConfig(&comm, size, unique_id, rank, &config);
  if (comm != nullptr) comms_.push_back(comm);
  GM_RETURN_IF_ERROR(Complete(comm, result));
  return comm;
}

absl::Status Lane::Close(ncclComm_t comm) {
  GM_RETURN_IF_ERROR(AwaitIdle());
  GM_RETURN_IF_ERROR(Complete(comm, ncclCommFinalize(comm)));
  std::erase(comms_, comm);
  return AbortUnlessOk(CheckNccl(nullptr, ncclCommDestroy(comm)));
}

absl::Status Lane::Run(ncclComm_t comm, Stream after, absl::FunctionRef<ncclResult_t()> post) {
  GM_RETURN_IF_ERROR(status_);
  return AbortUnlessOk(Post(comm, static_cast<cudaStream_t>(after.handle), post));
}

absl::Status Lane::Join(Stream stream) {
  if (!status_.ok() || last_ == nullptr) return status_;
  return AbortUnlessOk(
      CheckCuda(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream.handle), last_, 0),
                "cudaStreamWaitEvent"));
}

absl::Status Lane::Await(absl::FunctionRef<absl::StatusOr<bool>()> is_done) {
  GM_RETURN_IF_ERROR(status_);
  const absl::Time start = absl::Now();
  const auto poll = [&]() -> absl::Status {
    while (true) {
      GM_ASSIGN_OR_RETURN(const bool done, is_done());
      // Also when it is done, because an operation that has failed may end with wrong results.
      for (ncclComm_t comm : comms_) GM_RETURN_IF_ERROR(IsInProgress(comm).status());
      if (done) return absl::OkStatus();
      const absl::Duration waited = absl::Now() - start;
      if (waited > patience_) {
        return absl::DeadlineExceededError(
            absl::StrCat("gave up waiting for the GPU and the other ranks after ",
                         absl::FormatDuration(patience_)));
      }
      waited < kSpin ? std::this_thread::yield() : absl::SleepFor(kNap);
    }
  };
  return AbortUnlessOk(poll());
}

absl::Status Lane::AwaitIdle() {
  return Await([&]() -> absl::StatusOr<bool> {
    const cudaError_t state = cudaStreamQuery(stream_);
    if (state == cudaErrorNotReady) {
      cudaGetLastError();  // Or the next launch would be blamed for it.
      return false;
    }
    GM_RETURN_IF_ERROR(CheckCuda(state, "cudaStreamQuery"));
    return true;
  });
}

absl::Status Lane::AbortUnlessOk(const absl::Status& status) {
  status_.Update(status);
  if (status_.ok() || comms_.empty()) return status_;
  // As a group, since aborting one frees memory, which waits for the stuck kernels of the others.
  ncclGroupStart();
  for (ncclComm_t comm : std::exchange(comms_, {})) ncclCommAbort(comm);
  ncclGroupEnd();
  return status_;
}

absl::Status Lane::Post(ncclComm_t comm, cudaStream_t after,
                        absl::FunctionRef<ncclResult_t()> post) {
  GM_ASSIGN_OR_RETURN(cudaEvent_t can_begin, backlog_.Mark(after));
  GM_RETURN_IF_ERROR(CheckCuda(cudaStreamWaitEvent(stream_, can_begin, 0), "cudaStreamWaitEvent"));
  GM_RETURN_IF_ERROR(CheckNccl(comm, ncclGroupStart()));
  const ncclResult_t posted = post();
  const ncclResult_t ended = ncclGroupEnd();
  GM_RETURN_IF_ERROR(Complete(comm, IsError(posted) ? posted : ended));
  GM_ASSIGN_OR_RETURN(last_, backlog_.Mark(stream_));
  backlog_.Add(can_begin, last_);
  return absl::OkStatus();
}

absl::Status Lane::Complete(ncclComm_t comm, ncclResult_t result) {
  const Pulse::Wait wait("wait for the GPU");
  GM_RETURN_IF_ERROR(AbortUnlessOk(CheckNccl(comm, result)));
  return Await([&]() -> absl::StatusOr<bool> {
    GM_ASSIGN_OR_RETURN(const bool is_in_progress, IsInProgress(comm));
    return !is_in_progress;
  });
}

}  // namespace gradmesh::comm
