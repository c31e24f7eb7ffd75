#include "worker/rank/task/rank_task.h"

#include <sys/resource.h>

#include "absl/log/absl_log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/long_rows.h"
#include "re2/re2.h"
#include "worker/rank/checkpoint/weights_file.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/infer/inference.h"
#include "worker/rank/ops/deterministic_forms.h"
#include "worker/rank/train/training.h"

namespace gradmesh::rank {
namespace {

int64_t PeakMemory() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

absl::StatusOr<v1::RankSummary> RunOnMesh(const RankContext& context, FileSystem& files,
                                          const v1::Task& task, RankReporter& reporter) {
  v1::RankSummary summary;
  summary.set_rank(context.rank());
  summary.set_idle_memory_bytes(PeakMemory());
  GM_ASSIGN_OR_RETURN(const auto model, LoadModel(files, task, context));
  for (const auto& shard : model->shards()) {
    ABSL_LOG(INFO) << "holding " << FormatShape(shard->box().shape) << " of "
                   << Quoted(shard->variable().name()) << " "
                   << FormatShape(shard->variable().shape());
    v1::RankSummary::Shard& entry = *summary.add_shards();
    entry.set_variable(shard->variable().name());
    entry.mutable_offset()->Assign(shard->box().offset.begin(), shard->box().offset.end());
    entry.mutable_shape()->Assign(shard->values().sizes().begin(), shard->values().sizes().end());
  }
  GM_RETURN_IF_ERROR(task.spec().has_apply()
                         ? RunInference({files, task, context, *model, reporter})
                         : RunTraining(files, task, context, *model, reporter, summary));
  summary.set_peak_memory_bytes(PeakMemory());
  return summary;
}

// Returns the ways to need less memory. Fewer rows at a time is one only if there are several.
std::string MemoryAdvice(const v1::Task& task, int rank) {
  const v1::Plan& plan = task.train().plan();
  const int64_t rows =
      plan.micro_batch_rows() > 0 ? plan.micro_batch_rows() : plan.batch_rows(rank);
  return absl::StrCat(rows > 1 ? absl::StrCat("Lower train.micro_batch_size (it ran ",
                                              Counted(rows, "row"), " at once), use more ranks,")
                               : "It ran only one row at a time. Use more ranks,",
                      " or state a smaller resources.device_memory so that the planner splits more",
                      LongRowAdvice(task.spec(), task.train().data(), rows));
}

// Recognizes std::bad_alloc, and the message of LibTorch's allocator for the CPU.
bool IsOutOfHostMemory(const absl::Status& status) {
  return absl::StrContains(status.message(), "out of host memory") ||
         absl::StrContains(status.message(), "DefaultCPUAllocator: can't allocate memory");
}

absl::Status ExplainOutOfHostMemory(const absl::Status& status, const v1::Task& task, int rank) {
  static const LazyRE2 request = {R"(tried to allocate (\d+) bytes)"};
  int64_t bytes = 0;
  RE2::PartialMatch(status.message(), *request, &bytes);
  return absl::ResourceExhaustedError(absl::StrCat(
      "rank ", rank, " ran out of host memory",
      bytes > 0 ? " when it asked for " + FormatBytes(bytes) : "", ". ", MemoryAdvice(task, rank)));
}

absl::Status ExplainOutOfMemory(const absl::Status& status, const v1::Task& task, int rank,
                                const Gpu::Memory& memory) {
  static const LazyRE2 request = {R"(Tried to allocate ([\d.]+ \w+))"};
  std::string asked = "more";
  RE2::PartialMatch(status.message(), *request, &asked);
  return absl::ResourceExhaustedError(
      absl::StrCat("rank ", rank, " ran out of memory on ", task.gpus(0), ": it asked for ", asked,
                   " when its tensors had reached ", FormatBytes(memory.peak_tensors),
                   " of the GPU's ", FormatBytes(memory.total), ", of which ",
                   FormatBytes(memory.free), " is free. ", MemoryAdvice(task, rank)));
}

Device DeviceFor(const v1::Task& task, const Gpu* gpu) {
  const int threads = task.train().plan().threads();
  if (gpu == nullptr) return Device::Cpu(threads);
  const v1::TrainSpec& train = task.spec().train();
  // A job that version 1 has stored lacks the field, and counts as deterministic.
  const bool deterministic = !train.has_deterministic() || train.deterministic();
  Device device = Device::On(*gpu, threads, {.tf32 = train.tf32(), .deterministic = deterministic});
  if (deterministic) RegisterDeterministicForms(device);
  return device;
}

// After a device-side assert, cuBLAS, cuDNN and NCCL fail in words of their own, so the device is
// asked as well.
absl::Status BlameAssertOnJob(const Device& device, const absl::Status& status) {
  if (status.ok()) return status;
  const auto ask_device = [&] {
    device.CheckForFault();
    return absl::OkStatus();
  };
  return IsDeviceAssert(status) || IsDeviceAssert(Guarded(ask_device)) ? ExplainDeviceAssert()
                                                                       : status;
}

}  // namespace

absl::StatusOr<v1::RankSummary> RunRankTask(FileSystem& files, const v1::Task& task,
                                            comm::Communicator& hosts, RankReporter& reporter) {
  const v1::Plan& plan = task.train().plan();
  std::unique_ptr<Gpu> gpu;
  if (plan.device() == v1::CUDA) {
    GM_ASSIGN_OR_RETURN(gpu, Gpu::Open());
  }
  const Device device = DeviceFor(task, gpu.get());
  GM_ASSIGN_OR_RETURN(RankContext context, RankContext::Join(plan, device, hosts));
  absl::StatusOr<v1::RankSummary> summary =
      Guarded([&] { return RunOnMesh(context, files, task, reporter); });
  if (gpu && IsOutOfDeviceMemory(summary.status())) {
    return ExplainOutOfMemory(summary.status(), task, context.rank(), gpu->memory());
  }
  if (IsOutOfHostMemory(summary.status())) {
    return ExplainOutOfHostMemory(summary.status(), task, context.rank());
  }
  GM_RETURN_IF_ERROR(BlameAssertOnJob(device, summary.status()));
  if (gpu) {
    summary->set_gpu(task.gpus(0));
    summary->set_peak_device_memory_bytes(gpu->memory().peak_tensors);
  }
  GM_RETURN_IF_ERROR(BlameAssertOnJob(device, context.Leave()));
  return summary;
}

}  // namespace gradmesh::rank
