#ifndef GRADMESH_WORKER_RANK_DEVICE_HOST_MEMORY_H_
#define GRADMESH_WORKER_RANK_DEVICE_HOST_MEMORY_H_

#include "ATen/core/Tensor.h"

namespace gradmesh::rank {

// Tunes this process's heap for steps that allocate and free the same tensors again and again.
void TuneHostAllocator();

// Gives the system the freed memory that is kept for the next step. Call this where other work
// begins, whose tensors may have other sizes.
void ReleaseIdleMemory();

// Returns zeros in huge pages, which take no memory until they are written. Throws if they cannot
// be mapped.
at::Tensor MappedZeros(at::IntArrayRef shape, at::ScalarType type);

inline constexpr int64_t kHugePageBytes = 2 << 20;

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_DEVICE_HOST_MEMORY_H_
