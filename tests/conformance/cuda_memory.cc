// Implements memory.h for a GPU, or for the double of one.

#include <cuda_runtime_api.h>

#include "absl/log/absl_check.h"
#include "tests/conformance/memory.h"

namespace gradmesh::conformance {
namespace {

void Check(cudaError_t code) { ABSL_CHECK(code == cudaSuccess) << cudaGetErrorString(code); }

cudaStream_t SharedStream() {
  static cudaStream_t stream = nullptr;
  if (stream == nullptr) Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0));
  return stream;
}

}  // namespace

Stream TestStream() { return {SharedStream()}; }

void* Allocate(size_t bytes) {
  void* pointer = nullptr;
  Check(cudaMalloc(&pointer, bytes));
  return pointer;
}

void Free(void* pointer) {
  Check(cudaStreamSynchronize(SharedStream()));
  Check(cudaFree(pointer));
}

void CopyIn(void* to, const void* from, size_t bytes) {
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, SharedStream()));
}

void CopyOut(void* to, const void* from, size_t bytes) {
  Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, SharedStream()));
  Check(cudaStreamSynchronize(SharedStream()));
}

}  // namespace gradmesh::conformance
