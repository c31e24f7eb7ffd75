// GM_HOST_DEVICE marks a function that both the CPU and the CUDA kernels call. It is always
// inlined.

#ifndef GRADMESH_COMMON_BASE_HOST_DEVICE_H_
#define GRADMESH_COMMON_BASE_HOST_DEVICE_H_

#ifdef __CUDACC__
#define GM_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define GM_HOST_DEVICE inline __attribute__((always_inline))
#endif

#endif  // GRADMESH_COMMON_BASE_HOST_DEVICE_H_
