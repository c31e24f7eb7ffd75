#include "worker/daemon/nvml.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace gradmesh::worker {
namespace {

// These structs mirror those of NVIDIA's nvml.h, which a build for CPUs does not have.
struct Memory {
  uint64_t total;
  uint64_t free;
  uint64_t used;
};

struct Utilization {
  unsigned gpu_percent;
  unsigned memory_percent;
};

constexpr unsigned kMaxTextLength = 96;

}  // namespace

absl::StatusOr<std::unique_ptr<Nvml>> Nvml::Load() {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return absl::NotFoundError("no NVIDIA driver is installed (libnvidia-ml.so.1 is missing)");
  }
  std::unique_ptr<Nvml> nvml(new Nvml(library));
  GM_RETURN_IF_ERROR(nvml->Call("nvmlInit_v2"));
  return nvml;
}

template <typename... Arguments>
absl::Status Nvml::Call(const char* function, Arguments... arguments) const {
  const auto call = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, function));
  const auto explain = reinterpret_cast<const char* (*)(int)>(dlsym(library_, "nvmlErrorString"));
  if (call == nullptr || explain == nullptr) {
    return absl::UnimplementedError(
        absl::StrCat("the NVIDIA driver is too old to have ", function));
  }
  const int code = call(arguments...);
  if (code == 0) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("the NVIDIA driver failed in ", function, ": ", explain(code)));
}

absl::StatusOr<std::vector<v1::Gpu>> Nvml::Find(std::optional<std::string_view> visible) const {
  unsigned count = 0;
  GM_RETURN_IF_ERROR(Call("nvmlDeviceGetCount_v2", &count));
  // A card that cannot be reached keeps its number, and has no GPUs.
  std::vector<Card> cards(count);
  std::vector<v1::Gpu> found;
  absl::Status first_error;
  for (unsigned i = 0; i < count; ++i) {
    const absl::Status status = ReadCard(i, cards[i]);
    LOG_IF(WARNING, !status.ok()) << "GPU " << i << " will not be used: " << status.message();
    first_error.Update(status);
    if (!visible) found.insert(found.end(), cards[i].gpus.begin(), cards[i].gpus.end());
  }

  const auto is_found = [&](const v1::Gpu& gpu) {
    return std::ranges::count(found, gpu.uuid(), &v1::Gpu::uuid) > 0;
  };
  for (const std::string_view entry : absl::StrSplit(visible.value_or(""), ',')) {
    // As in CUDA, the list ends at the first entry that is invalid or repeats a GPU.
    const auto gpus = Pick(absl::StripAsciiWhitespace(entry), cards);
    if (!gpus || std::ranges::any_of(*gpus, is_found)) break;
    found.insert(found.end(), gpus->begin(), gpus->end());
  }
  if (!found.empty()) return found;
  if (count == 0) return absl::NotFoundError("the NVIDIA driver finds no GPU");
  GM_RETURN_IF_ERROR(first_error);
  return absl::NotFoundError(absl::StrCat("CUDA_VISIBLE_DEVICES=", Quoted(*visible),
                                          " hides the host's ", Counted(count, "GPU")));
}

void Nvml::Measure(v1::Gpu& gpu) const {
  gpu.clear_used_memory_bytes();
  gpu.clear_utilization();
  Handle handle = nullptr;
  if (!Call("nvmlDeviceGetHandleByUUID", gpu.uuid().c_str(), &handle).ok()) return;
  if (Memory memory = {}; Call("nvmlDeviceGetMemoryInfo", handle, &memory).ok()) {
    gpu.set_used_memory_bytes(static_cast<int64_t>(memory.used));
  }
  if (Utilization use = {}; Call("nvmlDeviceGetUtilizationRates", handle, &use).ok()) {
    gpu.set_utilization(use.gpu_percent / 100.0);
  }
}

absl::StatusOr<std::string> Nvml::UuidOf(Handle handle) const {
  std::array<char, kMaxTextLength + 1> uuid = {};
  GM_RETURN_IF_ERROR(Call("nvmlDeviceGetUUID", handle, uuid.data(), kMaxTextLength));
  return Printable(uuid.data());
}

absl::StatusOr<v1::Gpu> Nvml::Describe(Handle handle) const {
  std::array<char, kMaxTextLength + 1> name = {};
  Memory memory = {};
  v1::Gpu gpu;
  GM_ASSIGN_OR_RETURN(*gpu.mutable_uuid(), UuidOf(handle));
  GM_RETURN_IF_ERROR(Call("nvmlDeviceGetName", handle, name.data(), kMaxTextLength));
  GM_RETURN_IF_ERROR(Call("nvmlDeviceGetMemoryInfo", handle, &memory));
  gpu.set_model(Printable(name.data()));
  gpu.set_memory_bytes(static_cast<int64_t>(memory.total));
  Measure(gpu);
  return gpu;
}

absl::Status Nvml::ReadCard(unsigned index, Card& card) const {
  Handle handle = nullptr;
  GM_RETURN_IF_ERROR(Call("nvmlDeviceGetHandleByIndex_v2", index, &handle));
  GM_ASSIGN_OR_RETURN(card.uuid, UuidOf(handle));
  unsigned is_sliced = 0;
  unsigned after_reset = 0;
  // The call fails on a card that has no MIG.
  if (!Call("nvmlDeviceGetMigMode", handle, &is_sliced, &after_reset).ok() || is_sliced == 0) {
    GM_ASSIGN_OR_RETURN(v1::Gpu whole, Describe(handle));
    card.gpus.push_back(std::move(whole));
    return absl::OkStatus();
  }
  unsigned places = 0;
  GM_RETURN_IF_ERROR(Call("nvmlDeviceGetMaxMigDeviceCount", handle, &places));
  for (unsigned place = 0; place < places; ++place) {
    // The call fails for a place that is empty, or whose slice belongs to another container.
    Handle slice = nullptr;
    if (!Call("nvmlDeviceGetMigDeviceHandleByIndex", handle, place, &slice).ok()) continue;
    GM_ASSIGN_OR_RETURN(v1::Gpu part, Describe(slice));
    card.gpus.push_back(std::move(part));
  }
  if (!card.gpus.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(card.uuid, " is in MIG mode and has no slice; make some with nvidia-smi mig"));
}

std::optional<std::vector<v1::Gpu>> Nvml::Pick(std::string_view entry,
                                               const std::vector<Card>& cards) {
  if (size_t number = 0; absl::SimpleAtoi(entry, &number)) {
    return number < cards.size() ? std::optional(cards[number].gpus) : std::nullopt;
  }
  if (!entry.starts_with("GPU-") && !entry.starts_with("MIG-")) return std::nullopt;
  // A prefix of a UUID is accepted if it matches exactly one card or slice.
  std::vector<std::vector<v1::Gpu>> matches;
  for (const Card& card : cards) {
    if (card.uuid.starts_with(entry)) matches.push_back(card.gpus);
    for (const v1::Gpu& gpu : card.gpus) {
      if (gpu.uuid() != card.uuid && gpu.uuid().starts_with(entry)) matches.push_back({gpu});
    }
  }
  return matches.size() == 1 ? std::optional(matches[0]) : std::nullopt;
}

}  // namespace gradmesh::worker
