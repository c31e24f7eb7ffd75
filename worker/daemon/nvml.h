#ifndef GRADMESH_WORKER_DAEMON_NVML_H_
#define GRADMESH_WORKER_DAEMON_NVML_H_

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/coordinator.pb.h"

namespace gradmesh::worker {

// NVIDIA's management library. It comes with the driver, so it is loaded only if it is there.
class Nvml {
 public:
  // An error says what is missing.
  static absl::StatusOr<std::unique_ptr<Nvml>> Load();

  // `visible` is the value of CUDA_VISIBLE_DEVICES, if that is set. Its numbers count in the order
  // of nvidia-smi. Returns at least one GPU, or says why there is none.
  absl::StatusOr<std::vector<v1::Gpu>> Find(std::optional<std::string_view> visible) const;

  // Refreshes what changes.
  void Measure(v1::Gpu& gpu) const;

 private:
  using Handle = void*;

  explicit Nvml(void* library) : library_(library) {}

  template <typename... Arguments>
  absl::Status Call(const char* function, Arguments... arguments) const;
  absl::StatusOr<v1::Gpu> Describe(Handle handle) const;
  // One entry of CUDA_VISIBLE_DEVICES.
  std::optional<v1::Gpu> Pick(std::string_view entry, const std::vector<v1::Gpu>& all) const;

  void* const library_;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_NVML_H_
