#ifndef GRADMESH_COMMON_BASE_STREAM_H_
#define GRADMESH_COMMON_BASE_STREAM_H_

namespace gradmesh {

// The queue of a device that work is ordered on. On the CPU it is null, and work is complete when
// the call that asked for it returns.
struct Stream {
  void* handle = nullptr;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_STREAM_H_
