#include "coordinator/planner/planner.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/optimizer/settings.h"
#include "coordinator/planner/layout_map.h"
#include "coordinator/planner/search.h"

namespace gradmesh::coordinator {
namespace {

// CUDA, cuBLAS and NCCL take memory of their own, and the allocator cannot fill every gap.
int64_t UsableOf(int64_t gpu_bytes) {
  constexpr int64_t kLibraryBytes = 1'000'000'000;
  return std::max<int64_t>(1, gpu_bytes - gpu_bytes / 20 - kLibraryBytes);
}

struct Limit {
  int64_t bytes = INT64_MAX;
  std::string_view source;
};

// Returns the tightest of the limits that are known, which are those above 0.
Limit Least(std::initializer_list<Limit> limits) {
  Limit least;
  for (const Limit& limit : limits) {
    if (limit.bytes > 0 && limit.bytes < least.bytes) least = limit;
  }
  return least;
}

bool IsOnGpus(const v1::ResourceSpec& resources, const Hardware& hardware) {
  return hardware.gpu_bytes > 0 || resources.device() == "cuda";
}

Limit HostLimitOf(const v1::ResourceSpec& resources, const Hardware& hardware) {
  return Least({{hardware.host_bytes, "its share of the host"},
                {resources.host_memory(), "resources.host_memory"}});
}

// Returns the limit of the memory that a rank computes in: its GPU's, or else its host's.
Limit LimitOf(const v1::ResourceSpec& resources, const Hardware& hardware) {
  const Limit gpu = {hardware.gpu_bytes > 0 ? UsableOf(hardware.gpu_bytes) : 0,
                     "what a GPU has room for"};
  return Least({IsOnGpus(resources, hardware) ? gpu : HostLimitOf(resources, hardware),
                {resources.device_memory(), "resources.device_memory"}});
}

absl::Status CheckRunnable(const v1::JobSpec& spec, const v1::Program& program) {
  const v1::Node* statistics = FindBatchStatistics(program.graph());
  if (statistics == nullptr || !spec.train().has_micro_batch_size()) return absl::OkStatus();
  return BadField("train.micro_batch_size", "the batch normalisation ", Quoted(statistics->scope()),
                  " needs the whole batch at once, so micro-batches would change the result; leave "
                  "this out, or use layer_normalization");
}

}  // namespace

bool Adapt(const v1::JobSpec& spec, const Hardware& hardware, CostedPlan& costed) {
  const v1::ResourceSpec& resources = spec.resources();
  const v1::Estimate::Memory& needed = costed.estimate.ranks(0);
  const int64_t room = LimitOf(resources, hardware).bytes - needed.total();
  const bool on_gpus = IsOnGpus(resources, hardware);
  // A CPU fuses more operators, so its estimate may be too low for a GPU.
  if (on_gpus && costed.plan.device() == v1::CPU) return false;
  costed.plan.set_device(on_gpus ? v1::CUDA : v1::CPU);
  // A checkpoint is written in the background only if a copy of the state fits twice. The margin is
  // for the estimate's errors, and for pinned memory, which comes in powers of two.
  const int64_t state = needed.weights() + needed.slots();
  costed.plan.set_streams_checkpoints(
      state > (on_gpus ? HostLimitOf(resources, hardware).bytes : room) / 2);
  return room >= 0;
}

absl::StatusOr<CostedPlan> MakePlan(const v1::JobSpec& spec, const v1::DataSummary& data,
                                    const v1::Program& program, const Hardware& hardware,
                                    std::stop_token stop) {
  GM_RETURN_IF_ERROR(CheckRunnable(spec, program));
  GM_ASSIGN_OR_RETURN(Layouts stated, ApplyLayoutMap(spec.layout(), program));
  const v1::ResourceSpec& resources = spec.resources();
  const auto [limit, source] = LimitOf(resources, hardware);
  const PlanningInput job = {spec, program, std::move(stated),
                             OptimizerStateCounts(spec.optimizer(), program),
                             IsOnGpus(resources, hardware) ? v1::CUDA : v1::CPU};
  const SearchInput input = {job, data, limit, std::move(stop)};
  GM_ASSIGN_OR_RETURN(CostedPlan best, FindBestPlan(input));
  best.plan.set_threads(resources.has_threads() ? resources.threads() : hardware.threads_per_rank);
  if (Adapt(spec, hardware, best)) return best;
  GM_ASSIGN_OR_RETURN(const std::string advice, AdviceToFit(input, best));
  const v1::Estimate::Memory& needed = best.estimate.ranks(0);
  return BadField("resources", "the job does not fit on ", Counted(resources.ranks(), "rank"),
                  ": a rank needs ", FormatBytes(needed.total()), " (weights ",
                  FormatBytes(needed.weights()), ", gradients ", FormatBytes(needed.gradients()),
                  ", optimizer state ", FormatBytes(needed.slots()), ", activations ",
                  FormatBytes(needed.activations()), "), but ", source, " is ", FormatBytes(limit),
                  ". ", advice);
}

}  // namespace gradmesh::coordinator
