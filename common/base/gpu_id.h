// The ids by which workers name their GPUs.

#ifndef GRADMESH_COMMON_BASE_GPU_ID_H_
#define GRADMESH_COMMON_BASE_GPU_ID_H_

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace gradmesh {

// A worker names each GPU that it offers by the driver's UUID. If several ranks may share a GPU, it
// offers that GPU once for each of them, with "#" and a number after the UUID.
inline std::string SharedGpuId(std::string_view uuid, int share) {
  return absl::StrCat(uuid, "#", share);
}

// Returns the UUID that CUDA and NVML know, without the number of a share.
inline std::string DriverUuid(std::string_view id) {
  return std::string(id.substr(0, id.find('#')));
}

// Returns false for a MIG slice and for a share of a GPU.
inline bool IsWholeGpu(std::string_view id) {
  return !id.starts_with("MIG-") && id.find('#') == std::string_view::npos;
}

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_GPU_ID_H_
