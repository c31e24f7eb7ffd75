#include "coordinator/planner/planner.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/cost/estimate.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/mesh/layout.h"
#include "common/compiler/optimizer/settings.h"
#include "common/job/resolve.h"
#include "coordinator/planner/layout_map.h"
#include "coordinator/planner/strategy.h"

namespace gradmesh::coordinator {
namespace {

// With fewer rows at a time, matrix products run far below their speed.
constexpr int64_t kFewestEfficientRows = 32;

// CUDA, cuBLAS and NCCL take memory of their own, and the allocator cannot fill every gap.
int64_t UsableOf(int64_t gpu_bytes) {
  constexpr int64_t kLibraryBytes = 1'000'000'000;
  return std::max<int64_t>(1, gpu_bytes - gpu_bytes / 20 - kLibraryBytes);
}

struct Limit {
  int64_t bytes = INT64_MAX;
  std::string_view source;
};

// Of those that are known.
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

// Of the memory that a rank computes in.
Limit LimitOf(const v1::ResourceSpec& resources, const Hardware& hardware) {
  const Limit gpu = {hardware.gpu_bytes > 0 ? UsableOf(hardware.gpu_bytes) : 0,
                     "what a GPU has room for"};
  return Least({IsOnGpus(resources, hardware) ? gpu : HostLimitOf(resources, hardware),
                {resources.device_memory(), "resources.device_memory"}});
}

const v1::Estimate::Memory& Fullest(const v1::Estimate& estimate) {
  return *std::ranges::max_element(estimate.ranks(), {}, &v1::Estimate::Memory::total);
}

struct Search {
  CostedPlan Cost(const Strategy& strategy) const {
    v1::Plan plan = PlanWith(strategy, spec, program, stated);
    v1::Estimate estimate = EstimateCost(spec, data, program, plan);
    return {std::move(plan), std::move(estimate)};
  }

  bool Fits(const CostedPlan& costed) const { return Fullest(costed.estimate).total() <= limit; }

  bool MapNames(MeshAxis axis) const {
    return std::ranges::any_of(
        stated, [&](const auto& layout) { return layout && SplitAxes(*layout).Overlaps(axis); });
  }

  // Less is better. A plan should fit, give ranks to the axes that the map names, and keep the
  // map's tensor parallelism. Then a map gets the largest `model` axis, and no map the least
  // traffic.
  auto Score(const CostedPlan& costed) const {
    const v1::Mesh& mesh = costed.plan.mesh();
    return std::tuple(Fits(costed) ? 0 : Fullest(costed.estimate).total(),
                      MapNames(MeshAxis::kModel) && mesh.model() == 1,
                      MapNames(MeshAxis::kData) && mesh.data() == 1,
                      MapNames(MeshAxis::kModel)
                          ? std::ranges::count(costed.plan.variables(), v1::VariablePlan::GATHER,
                                               &v1::VariablePlan::use)
                          : 0,
                      MapNames(MeshAxis::kModel) ? -mesh.model() : 0,
                      costed.estimate.bytes_sent_per_step());
  }

  // Over all meshes, with and without tensor parallelism of the planner's own.
  CostedPlan Better(Strategy strategy) const {
    std::optional<CostedPlan> best;
    const bool is_given = spec.layout().has_mesh();
    for (strategy.model = 1; strategy.model <= strategy.ranks; ++strategy.model) {
      if (is_given ? strategy.model != spec.layout().mesh().model()
                   : strategy.ranks % strategy.model != 0) {
        continue;
      }
      for (const bool offers : {false, true}) {
        const bool is_pointless =
            offers ? strategy.model == 1
                   : strategy.model > 1 && !is_given && !MapNames(MeshAxis::kModel);
        if (is_pointless) continue;
        strategy.tensor_parallel = offers;
        CostedPlan costed = Cost(strategy);
        if (!best || Score(costed) < Score(*best)) best = std::move(costed);
      }
    }
    return *best;
  }

  // Those that save memory in cheaper ways come first.
  std::vector<Strategy> Strategies() const {
    const int ranks = spec.resources().ranks();
    std::vector<int64_t> micro_rows = {spec.train().micro_batch_size()};
    if (!spec.train().has_micro_batch_size() && FindRowMixing(program.graph()) == nullptr &&
        FindBatchStatistics(program.graph()) == nullptr) {
      for (int64_t rows = CeilDiv(spec.train().batch_size(), ranks) / 2; rows > 0; rows /= 2) {
        micro_rows.push_back(rows);
      }
    }
    std::vector<Strategy> strategies;
    for (const bool efficient : {true, false}) {
      for (const bool recomputes : {false, true}) {
        if (spec.train().has_recompute() && recomputes != spec.train().recompute()) continue;
        for (const auto thrift : {Strategy::kFast, Strategy::kSplitSlots, Strategy::kSplitDense}) {
          for (const int64_t rows : micro_rows) {
            if (efficient != (rows == micro_rows[0] || rows >= kFewestEfficientRows)) continue;
            strategies.push_back({.ranks = ranks,
                                  .thrift = thrift,
                                  .micro_batch_rows = rows,
                                  .recomputes = recomputes});
          }
        }
      }
    }
    return strategies;
  }

  // The first plan that fits, or else the smallest.
  CostedPlan Best() const {
    std::optional<CostedPlan> smallest;
    for (const Strategy& strategy : Strategies()) {
      CostedPlan costed = Better(strategy);
      if (Fits(costed)) return costed;
      if (!smallest || Fullest(costed.estimate).total() < Fullest(smallest->estimate).total()) {
        smallest = std::move(costed);
      }
    }
    return *smallest;
  }

  std::string Advice(const CostedPlan& smallest) const {
    const v1::Estimate::Memory& needed = Fullest(smallest.estimate);
    std::string advice =
        absl::StrCat("It would fit with ", FormatBytes(needed.total()), " for each rank");
    int64_t before = needed.total();
    for (int ranks = 2 * spec.resources().ranks(); ranks <= kMostRanks; ranks *= 2) {
      const CostedPlan costed = Cost({.ranks = ranks,
                                      .model = MapNames(MeshAxis::kModel) ? ranks : 1,
                                      .thrift = Strategy::kSplitDense,
                                      .micro_batch_rows = smallest.plan.micro_batch_rows(),
                                      .recomputes = smallest.plan.recomputes()});
      if (Fits(costed)) {
        absl::StrAppend(&advice, ", or on ", ranks, " ranks (", FormatMesh(costed.plan.mesh()),
                        ") with ", FormatBytes(limit), " each");
      }
      const int64_t total = Fullest(costed.estimate).total();
      if (Fits(costed) || (ranks > 2 && total >= before)) break;
      before = total;
    }
    if (needed.total() - needed.slots() <= limit) {
      advice += ", or with an optimizer that has fewer slots, such as sgd";
    }
    if (!HasBFloat16State(spec.optimizer()) && needed.total() - needed.slots() / 2 <= limit) {
      advice += ", or with optimizer.slot_type: bfloat16";
    }
    if (needed.total() - needed.activations() < limit) advice += ", or with a smaller batch";
    return advice;
  }

  const v1::JobSpec& spec;
  const v1::DataSummary& data;
  const v1::Program& program;
  const Layouts& stated;
  int64_t limit;
};

absl::Status CheckRunnable(const v1::JobSpec& spec, const v1::Program& program) {
  const bool has_micro_batches = spec.train().has_micro_batch_size();
  const v1::Node* mixing = FindRowMixing(program.graph());
  if (mixing != nullptr && (spec.resources().ranks() > 1 || has_micro_batches)) {
    return BadField("model.program", mixing->op(), " in ", PlaceOf(*mixing),
                    " mixes the rows of a batch, so this model runs only on one rank and without "
                    "micro-batches");
  }
  const v1::Node* statistics = FindBatchStatistics(program.graph());
  if (statistics == nullptr || !has_micro_batches) return absl::OkStatus();
  return BadField("train.micro_batch_size", "the batch normalisation ", Quoted(statistics->scope()),
                  " needs the whole batch at once, so micro-batches would change the result; leave "
                  "this out, or use layer_normalization");
}

}  // namespace

bool Adapt(const v1::JobSpec& spec, const Hardware& hardware, CostedPlan& costed) {
  const v1::ResourceSpec& resources = spec.resources();
  const v1::Estimate::Memory& needed = Fullest(costed.estimate);
  const int64_t room = LimitOf(resources, hardware).bytes - needed.total();
  const bool on_gpus = IsOnGpus(resources, hardware);
  costed.plan.set_device(on_gpus ? v1::CUDA : v1::CPU);
  // The margin is for the estimate's errors, and for pinned memory, which comes in powers of two.
  const int64_t state = needed.weights() + needed.slots();
  costed.plan.set_streams_checkpoints(
      state > (on_gpus ? HostLimitOf(resources, hardware).bytes : room) / 2);
  return room >= 0;
}

absl::StatusOr<CostedPlan> MakePlan(const v1::JobSpec& spec, const v1::DataSummary& data,
                                    const v1::Program& program, const Hardware& hardware,
                                    std::stop_token /*stop*/) {
  GM_RETURN_IF_ERROR(CheckRunnable(spec, program));
  GM_ASSIGN_OR_RETURN(const Layouts stated, ApplyLayoutMap(spec.layout(), program));
  const v1::ResourceSpec& resources = spec.resources();
  const auto [limit, source] = LimitOf(resources, hardware);
  const Search search = {spec, data, program, stated, limit};
  CostedPlan best = search.Best();
  best.plan.set_threads(resources.has_threads() ? resources.threads() : hardware.threads_per_rank);
  if (Adapt(spec, hardware, best)) return best;
  const v1::Estimate::Memory& needed = Fullest(best.estimate);
  return BadField("resources", "the job does not fit on ", Counted(resources.ranks(), "rank"),
                  ": a rank needs ", FormatBytes(needed.total()), " (weights ",
                  FormatBytes(needed.weights()), ", gradients ", FormatBytes(needed.gradients()),
                  ", slots ", FormatBytes(needed.slots()), ", activations ",
                  FormatBytes(needed.activations()), "), but ", source, " is ", FormatBytes(limit),
                  ". ", search.Advice(best));
}

}  // namespace gradmesh::coordinator
