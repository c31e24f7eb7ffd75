#ifndef GRADMESH_WORKER_DAEMON_NVML_H_
#define GRADMESH_WORKER_DAEMON_NVML_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/coordinator.pb.h"

namespace gradmesh::worker {

// Lists and measures GPUs through NVML, NVIDIA's management library. NVML comes with the driver, so
// it is loaded at run time, and the worker also runs on hosts that lack it.
class Nvml {
 public:
  // Fails with NOT_FOUND if no driver is installed, and with another code if the driver is broken.
  static absl::StatusOr<std::unique_ptr<Nvml>> Load();

  // Returns at least one GPU, or an error that says why there is none. A GPU in MIG mode counts as
  // its slices. `visible` is the value of CUDA_VISIBLE_DEVICES, if that is set, and its indices
  // follow the order of nvidia-smi.
  absl::StatusOr<std::vector<v1::Gpu>> Find(std::optional<std::string_view> visible) const;

  // Updates the used memory and the utilization. A figure that the driver lacks is cleared.
  void Measure(v1::Gpu& gpu) const;

 private:
  using Handle = void*;

  struct Card {
    std::string uuid;
    // The list holds the card itself, or its MIG slices.
    std::vector<v1::Gpu> gpus;
  };

  explicit Nvml(void* library) : library_(library) {}

  template <typename... Arguments>
  absl::Status Call(const char* function, Arguments... arguments) const;
  absl::StatusOr<v1::Gpu> Describe(Handle handle) const;
  absl::StatusOr<std::string> UuidOf(Handle handle) const;
  absl::Status ReadCard(unsigned index, Card& card) const;
  // Returns the GPUs that one entry of CUDA_VISIBLE_DEVICES names.
  static std::optional<std::vector<v1::Gpu>> Pick(std::string_view entry,
                                                  const std::vector<Card>& cards);

  void* const library_;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_NVML_H_
