#include <cuda_runtime_api.h>

#include <cstring>
#include <set>
#include <string>

#include "tests/doubles/cuda/failed_assertion.h"

using gradmesh::doubles::FailedAssertion;
using gradmesh::doubles::OnHost;
using gradmesh::doubles::Queue;

namespace {

// The first query of each stretch of work says that it is not ready, so callers have to poll.
std::set<Queue*> asked_once;

// gradmesh must never use the default stream by accident.
cudaError_t IfGiven(cudaStream_t stream, const std::function<void()>& call) {
  if (stream == nullptr) return cudaErrorInvalidValue;
  if (FailedAssertion::Fails("communicator")) return cudaErrorAssert;
  call();
  return cudaSuccess;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t code) {
  if (code == cudaErrorAssert) return FailedAssertion::kText;
  return code == cudaErrorInvalidValue ? "invalid argument" : "not ready";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  *stream = new Queue;
  return flags == cudaStreamNonBlocking ? cudaSuccess : cudaErrorInvalidValue;
}

// Other streams may still wait for this one.
cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (stream->End().HasPassed()) return cudaSuccess;
  if (asked_once.insert(stream).second) return cudaErrorNotReady;
  asked_once.erase(stream);
  return stream->End().Reach() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return IfGiven(stream, [&] { stream->Synchronize(); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return IfGiven(stream, [&] { stream->WaitFor(*event); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new Queue::Mark;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->HasPassed() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return IfGiven(stream, [&] { *event = stream->End(); });
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  *pointer = gradmesh::doubles::AllocateOnDevice(bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  gradmesh::doubles::FreeOnDevice(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return IfGiven(stream, [&] {
    if (kind == cudaMemcpyDeviceToHost) {
      stream->Synchronize();
      std::memcpy(to, OnHost(from), bytes);
    } else {
      stream->Add([to, staged = std::string(static_cast<const char*>(from), bytes)] {
        std::memcpy(OnHost(to), staged.data(), staged.size());
      });
    }
  });
}
