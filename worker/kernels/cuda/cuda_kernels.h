#ifndef GRADMESH_WORKER_KERNELS_CUDA_CUDA_KERNELS_H_
#define GRADMESH_WORKER_KERNELS_CUDA_CUDA_KERNELS_H_

#include "worker/kernels/kernels.h"

namespace gradmesh::kernels {

// Returns the kernels for the current GPU, of which a process uses one. A failed launch throws
// std::runtime_error. A fault inside a kernel shows only in some later CUDA call.
const Kernels& CudaKernels();

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CUDA_CUDA_KERNELS_H_
