#ifndef GRADMESH_WORKER_KERNELS_CUDA_CUDA_KERNELS_H_
#define GRADMESH_WORKER_KERNELS_CUDA_CUDA_KERNELS_H_

#include "worker/kernels/kernels.h"

namespace gradmesh::kernels {

// Runs on the current GPU, of which a process uses one. A launch that fails throws
// std::runtime_error; a fault in a kernel shows only in some later CUDA call.
const Kernels& CudaKernels();

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CUDA_CUDA_KERNELS_H_
