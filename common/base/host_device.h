#ifndef GRADMESH_COMMON_BASE_HOST_DEVICE_H_
#define GRADMESH_COMMON_BASE_HOST_DEVICE_H_

// Marks code that the CPU and CUDA kernels share.
#ifdef __CUDACC__
#define GM_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define GM_HOST_DEVICE inline __attribute__((always_inline))
#endif

#endif  // GRADMESH_COMMON_BASE_HOST_DEVICE_H_
