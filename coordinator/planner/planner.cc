#include "coordinator/planner/planner.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/lowering/estimate.h"
#include "common/mesh/layout.h"
#include "common/program/analysis.h"
#include "coordinator/planner/layout_map.h"
#include "coordinator/planner/strategy.h"

namespace gradmesh::coordinator {
namespace {

constexpr int kMostRanks = 4096;
// With fewer rows at a time, matrix products run far below their speed.
constexpr int64_t kFewestEfficientRows = 32;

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

  // With and without tensor parallelism of the planner's own.
  CostedPlan Better(Strategy strategy) const {
    CostedPlan plain = Cost(strategy);
    if (strategy.ranks == 1 || (spec.layout().has_mesh() && spec.layout().mesh().model() == 1))
      return plain;
    strategy.tensor_parallel = true;
    CostedPlan parallel = Cost(strategy);
    const auto score = [&](const CostedPlan& costed) {
      return std::pair(Fits(costed) ? 0 : Fullest(costed.estimate).total(),
                       costed.estimate.bytes_sent_per_step());
    };
    return score(parallel) < score(plain) ? parallel : plain;
  }

  // The first plan that fits, or else the smallest.
  CostedPlan Best(int ranks) const {
    std::vector<int64_t> micro_rows = {spec.train().micro_batch_size()};
    if (!spec.train().has_micro_batch_size() && !spec.model().has_program() &&
        FindBatchStatistics(program.graph()) == nullptr) {
      for (int64_t rows = CeilDiv(spec.train().batch_size(), ranks) / 2; rows > 0; rows /= 2)
        micro_rows.push_back(rows);
    }
    std::optional<CostedPlan> smallest;
    for (const bool efficient : {true, false}) {
      for (const auto thrift : {Strategy::kFast, Strategy::kSplitSlots, Strategy::kSplitDense}) {
        for (const int64_t rows : micro_rows) {
          if (efficient != (rows == micro_rows[0] || rows >= kFewestEfficientRows)) continue;
          CostedPlan costed = Better({.ranks = ranks, .thrift = thrift, .micro_batch_rows = rows});
          if (Fits(costed)) return costed;
          if (!smallest || Fullest(costed.estimate).total() < Fullest(smallest->estimate).total())
            smallest = std::move(costed);
        }
      }
    }
    return *smallest;
  }

  std::string Advice(const v1::Estimate::Memory& needed) const {
    std::string advice =
        absl::StrCat("It would fit with ", FormatBytes(needed.total()), " for each rank");
    v1::JobSpec any_mesh = spec;
    any_mesh.mutable_layout()->clear_mesh();
    const Search wider = {any_mesh, data, program, stated, limit};
    for (int ranks = 2 * spec.resources().ranks(); ranks <= kMostRanks; ranks *= 2) {
      const CostedPlan costed = wider.Best(ranks);
      if (!Fits(costed)) continue;
      absl::StrAppend(&advice, ", or on ", ranks, " ranks (", FormatMesh(costed.plan.mesh()),
                      ") with ", FormatBytes(limit), " each");
      break;
    }
    if (needed.total() - needed.slots() <= limit)
      advice += ", or with an optimizer that has fewer slots, such as sgd";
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
  if (spec.model().has_program() && (spec.resources().ranks() > 1 || has_micro_batches)) {
    return BadField("model.program",
                    "an exported Program runs on one rank, with whole batches: nothing checks that "
                    "its operators keep the rows of a batch apart");
  }
  const v1::Node* statistics = FindBatchStatistics(program.graph());
  if (statistics == nullptr || !has_micro_batches) return absl::OkStatus();
  return BadField("train.micro_batch_size", "the batch normalisation ", Quoted(statistics->scope()),
                  " needs the whole batch at once, so micro-batches would change the result; leave "
                  "this out, or use layer_normalization");
}

}  // namespace

absl::StatusOr<CostedPlan> MakePlan(const v1::JobSpec& spec, const v1::DataSummary& data,
                                    const v1::Program& program, const Hardware& hardware) {
  GM_RETURN_IF_ERROR(CheckRunnable(spec, program));
  GM_ASSIGN_OR_RETURN(const Layouts stated, ApplyLayoutMap(spec.layout(), program));
  const v1::ResourceSpec& resources = spec.resources();
  int64_t limit = INT64_MAX;
  std::string_view source;
  for (const auto& [bytes, name] :
       {std::pair{hardware.memory_bytes / resources.ranks(), "its share of the host"},
        {resources.host_memory(), "resources.host_memory"},
        {resources.device_memory(), "resources.device_memory"}}) {
    if (bytes > 0 && bytes < limit) std::tie(limit, source) = std::pair(bytes, name);
  }

  const Search search = {spec, data, program, stated, limit};
  CostedPlan best = search.Best(resources.ranks());
  best.plan.set_threads(resources.has_threads() ? resources.threads() : hardware.threads_per_rank);
  if (search.Fits(best)) return best;
  const v1::Estimate::Memory& needed = Fullest(best.estimate);
  return BadField("resources", "the job does not fit on ", Counted(resources.ranks(), "rank"),
                  ": a rank needs ", FormatBytes(needed.total()), " (weights ",
                  FormatBytes(needed.weights()), ", gradients ", FormatBytes(needed.gradients()),
                  ", slots ", FormatBytes(needed.slots()), ", activations ",
                  FormatBytes(needed.activations()), "), but ", source, " is ", FormatBytes(limit),
                  ". ", search.Advice(needed));
}

}  // namespace gradmesh::coordinator
