#ifndef GRADMESH_TESTS_DOUBLES_CUDA_INCLUDE_CUDA_RUNTIME_API_H_
#define GRADMESH_TESTS_DOUBLES_CUDA_INCLUDE_CUDA_RUNTIME_API_H_

// A double of the part of CUDA's runtime that gradmesh calls.

#include <cstddef>

#include "tests/doubles/cuda/queue.h"

// NOLINTBEGIN(readability-identifier-naming)
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorNotReady, cudaErrorAssert };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
inline constexpr unsigned cudaStreamNonBlocking = 1;
inline constexpr unsigned cudaEventDisableTiming = 2;
using cudaStream_t = gradmesh::doubles::Queue*;
using cudaEvent_t = gradmesh::doubles::Queue::Mark*;
// NOLINTEND(readability-identifier-naming)

const char* cudaGetErrorString(cudaError_t code);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDeviceCount(int* count);

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest);
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamQuery(cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);

cudaError_t cudaMalloc(void** pointer, size_t bytes);
cudaError_t cudaFree(void* pointer);
// The host's memory counts as pageable.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);

#endif  // GRADMESH_TESTS_DOUBLES_CUDA_INCLUDE_CUDA_RUNTIME_API_H_
