#include "worker/daemon/gpus.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "absl/log/log.h"
#include "common/base/gpu_id.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace gradmesh::worker {
namespace {

constexpr absl::Duration kMeasureInterval = absl::Seconds(1);
constexpr absl::Duration kProbeTimeout = absl::Minutes(2);

absl::Status Probe(const Launcher& launcher, const v1::Gpu& gpu) {
  if (access(launcher.gpu_rank_program.c_str(), F_OK) != 0) {
    return absl::FailedPreconditionError(
        "this gradmesh was built without CUDA (the wheel has it, as does ./dev build --cuda)");
  }
  const Command command = launcher.ProbeFor(gpu.uuid());
  GM_ASSIGN_OR_RETURN(const auto probe, Child::Start(command));
  if (!probe->process().AwaitEnd(kProbeTimeout)) {
    return absl::DeadlineExceededError("CUDA did not start within " +
                                       absl::FormatDuration(kProbeTimeout));
  }
  if (probe->HasSucceeded()) return absl::OkStatus();
  const std::string output = LogTail(command.output);
  return absl::FailedPreconditionError(
      output.empty() ? "gradmesh-rank-cuda " + *probe->ExitDescription() : output);
}

v1::Gpu ShareOf(v1::Gpu gpu, int share, int shares) {
  if (shares == 1) return gpu;
  gpu.set_uuid(SharedGpuId(gpu.uuid(), share));
  gpu.set_memory_bytes(gpu.memory_bytes() / shares);
  if (gpu.has_used_memory_bytes()) gpu.set_used_memory_bytes(gpu.used_memory_bytes() / shares);
  return gpu;
}

std::optional<std::string_view> VisibleDevices() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible == nullptr ? std::nullopt : std::optional<std::string_view>(visible);
}

// Counts the NVIDIA GPUs on the PCI bus that have no NVIDIA driver. A container also sees GPUs that
// its host drives or has passed to a virtual machine, and those do not count.
int CountGpusWithoutDriver() {
  int count = 0;
  std::error_code error;
  for (const auto& device : std::filesystem::directory_iterator("/sys/bus/pci/devices", error)) {
    std::string vendor;
    std::string kind;
    std::ifstream(device.path() / "vendor") >> vendor;
    std::ifstream(device.path() / "class") >> kind;
    const bool is_nvidia_gpu = vendor == "0x10de" && kind.starts_with("0x03");
    const auto driver = std::filesystem::read_symlink(device.path() / "driver", error).filename();
    if (is_nvidia_gpu && driver != "nvidia" && driver != "vfio-pci") ++count;
  }
  return count;
}

absl::StatusOr<std::unique_ptr<Nvml>> LoadDriver() {
  absl::StatusOr<std::unique_ptr<Nvml>> nvml = Nvml::Load();
  const int driverless = absl::IsNotFound(nvml.status()) ? CountGpusWithoutDriver() : 0;
  if (driverless == 0) return nvml;
  return absl::FailedPreconditionError(
      absl::StrCat("it has ", Counted(driverless, "GPU"), ", but ", nvml.status().message()));
}

}  // namespace

Gpus::Gpus(const Launcher& launcher, int ranks_per_gpu) : ranks_per_gpu_(ranks_per_gpu) {
  found_ = Find(launcher);
  are_unusable_ = !found_.ok() && !absl::IsNotFound(found_) && VisibleDevices() != "";
  LOG_IF(WARNING, are_unusable_) << Printable(found_.message());
  if (found_.ok()) thread_ = std::jthread([this] { MeasureLoop(); });
}

void Gpus::Describe(v1::WorkerInfo& info) const {
  const absl::MutexLock lock(mutex_);
  info.clear_gpus();
  // With the shares in this order, two ranks of a job share a GPU only when every GPU has a rank.
  for (int share = 0; share < ranks_per_gpu_; ++share) {
    for (const v1::Gpu& gpu : gpus_) *info.add_gpus() = ShareOf(gpu, share, ranks_per_gpu_);
  }
  info.set_why_no_gpus(Printable(found_.message()));
  info.set_has_unusable_gpus(are_unusable_);
}

absl::Status Gpus::Find(const Launcher& launcher) {
  GM_ASSIGN_OR_RETURN(nvml_, LoadDriver());
  GM_ASSIGN_OR_RETURN(const std::vector<v1::Gpu> gpus, nvml_->Find(VisibleDevices()));

  // Whether CUDA works depends on the build, the driver and the model, so one probe per model
  // is enough.
  absl::Status refusal;
  const absl::MutexLock lock(mutex_);
  for (const v1::Gpu& gpu : gpus) {
    const bool is_proven = std::ranges::count(gpus_, gpu.model(), &v1::Gpu::model) > 0;
    const absl::Status usable = is_proven ? absl::OkStatus() : Probe(launcher, gpu);
    LOG(INFO) << gpu.uuid() << " (" << gpu.model() << ", " << FormatBytes(gpu.memory_bytes())
              << (usable.ok() ? ") is available to jobs" : ") will not be used: ")
              << Printable(usable.message());
    if (usable.ok()) gpus_.push_back(gpu);
    refusal.Update(usable);
  }
  if (!gpus_.empty()) return absl::OkStatus();
  return Annotate(absl::StrCat("its ", Counted(std::ssize(gpus), "GPU"), " cannot be used"),
                  refusal);
}

void Gpus::MeasureLoop() {
  while (!stopping_.WaitForNotificationWithTimeout(kMeasureInterval)) {
    std::vector<v1::Gpu> copy;
    {
      const absl::MutexLock lock(mutex_);
      copy = gpus_;
    }
    for (v1::Gpu& gpu : copy) nvml_->Measure(gpu);
    const absl::MutexLock lock(mutex_);
    gpus_ = std::move(copy);
  }
}

}  // namespace gradmesh::worker
