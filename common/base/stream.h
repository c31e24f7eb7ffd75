// A device stream that kernels and communicators can take without including CUDA's headers.

#ifndef GRADMESH_COMMON_BASE_STREAM_H_
#define GRADMESH_COMMON_BASE_STREAM_H_

namespace gradmesh {

// On a GPU, the handle is a cudaStream_t that the caller owns. On the CPU it is null, and work is
// complete when the call that asked for it returns.
struct Stream {
  void* handle = nullptr;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_STREAM_H_
