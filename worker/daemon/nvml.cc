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

// As in nvml.h, which a build for CPUs does not have.
struct Memory {
  uint64_t total;
  uint64_t free;
  uint64_t used;
};

struct Utilization {
  unsigned gpu_percent;
  unsigned memory_percent;
};

constexpr unsigned kLongestText = 96;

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
      absl::StrCat("the NVIDIA driver answers ", function, " with: ", explain(code)));
}

absl::StatusOr<std::vector<v1::Gpu>> Nvml::Find(std::optional<std::string_view> visible) const {
  unsigned count = 0;
  GM_RETURN_IF_ERROR(Call("nvmlDeviceGetCount_v2", &count));
  // One that cannot be reached keeps its number, with no UUID.
  std::vector<v1::Gpu> all(count);
  absl::Status trouble;
  for (unsigned i = 0; i < count; ++i) {
    Handle handle = nullptr;
    absl::Status status = Call("nvmlDeviceGetHandleByIndex_v2", i, &handle);
    const absl::StatusOr<v1::Gpu> gpu = status.ok() ? Describe(handle) : status;
    LOG_IF(WARNING, !gpu.ok()) << "GPU " << i << " is left out: " << gpu.status().message();
    trouble.Update(gpu.status());
    all[i] = gpu.value_or(v1::Gpu());
  }

  std::vector<v1::Gpu> found = visible ? std::vector<v1::Gpu>() : all;
  for (const std::string_view entry : absl::StrSplit(visible.value_or(""), ',')) {
    // As for CUDA itself, the list ends at the first entry that names no further GPU.
    std::optional<v1::Gpu> gpu = Pick(absl::StripAsciiWhitespace(entry), all);
    if (!gpu || std::ranges::count(found, gpu->uuid(), &v1::Gpu::uuid) > 0) break;
    found.push_back(*std::move(gpu));
  }
  std::erase_if(found, [](const v1::Gpu& gpu) { return gpu.uuid().empty(); });
  if (!found.empty()) return found;
  if (count == 0) return absl::NotFoundError("the NVIDIA driver finds no GPU");
  GM_RETURN_IF_ERROR(trouble);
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

absl::StatusOr<v1::Gpu> Nvml::Describe(Handle handle) const {
  std::array<char, kLongestText + 1> uuid = {};
  std::array<char, kLongestText + 1> name = {};
  Memory memory = {};
  GM_RETURN_IF_ERROR(Call("nvmlDeviceGetUUID", handle, uuid.data(), kLongestText));
  GM_RETURN_IF_ERROR(Call("nvmlDeviceGetName", handle, name.data(), kLongestText));
  GM_RETURN_IF_ERROR(Call("nvmlDeviceGetMemoryInfo", handle, &memory));
  v1::Gpu gpu;
  gpu.set_uuid(Printable(uuid.data()));
  gpu.set_model(Printable(name.data()));
  gpu.set_memory_bytes(static_cast<int64_t>(memory.total));
  Measure(gpu);
  return gpu;
}

std::optional<v1::Gpu> Nvml::Pick(std::string_view entry, const std::vector<v1::Gpu>& all) const {
  if (size_t number = 0; absl::SimpleAtoi(entry, &number)) {
    return number < all.size() ? std::optional(all[number]) : std::nullopt;
  }
  if (Handle handle = nullptr; entry.starts_with("MIG-")) {
    if (!Call("nvmlDeviceGetHandleByUUID", std::string(entry).c_str(), &handle).ok()) return {};
    const absl::StatusOr<v1::Gpu> part = Describe(handle);
    return part.ok() ? std::optional(*part) : std::nullopt;
  }
  const auto is_meant = [&](const v1::Gpu& gpu) { return gpu.uuid().starts_with(entry); };
  if (!entry.starts_with("GPU-") || std::ranges::count_if(all, is_meant) != 1) return std::nullopt;
  return *std::ranges::find_if(all, is_meant);
}

}  // namespace gradmesh::worker
