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

// NVIDIA's management library. It comes with the driver, so it is loaded only if it is there.
class Nvml {
 public:
  // An error says what is missing.
  static absl::StatusOr<std::unique_ptr<Nvml>> Load();

  // `visible` is the value of CUDA_VISIBLE_DEVICES, if that is set. Its numbers count in the order
  // of nvidia-smi. A GPU in MIG mode counts as its slices. Returns at least one GPU, or says why
  // there is none.
  absl::StatusOr<std::vector<v1::Gpu>> Find(std::optional<std::string_view> visible) const;

  // Refreshes what changes.
  void Measure(v1::Gpu& gpu) const;

 private:
  using Handle = void*;

  struct Card {
    std::string uuid;
    // The card itself, or its MIG slices.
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
