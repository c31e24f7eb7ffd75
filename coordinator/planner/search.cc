#include "coordinator/planner/search.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/cost/estimate.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/mesh/layout.h"
#include "common/compiler/optimizer/settings.h"
#include "common/job/long_rows.h"
#include "common/job/resolve.h"

namespace gradmesh::coordinator {
namespace {

// With fewer rows at a time, matrix products run far below their speed.
constexpr int64_t kFewestEfficientRows = 32;
// The meshes that are tried, times the nodes and values of the Program, stay below this.
constexpr int64_t kMeshBudget = 600'000;

absl::StatusOr<CostModel> LowerWith(const SearchInput& input, const Strategy& strategy) {
  if (input.stop.stop_requested()) return absl::CancelledError("planning was cancelled");
  const PlanningInput& job = input.job;
  return CostModel(job.spec, input.data, job.program, job.state_counts, PlanWith(strategy, job));
}

bool MapNames(const PlanningInput& job, MeshAxis axis) {
  return std::ranges::any_of(
      job.stated, [&](const auto& layout) { return layout && SplitAxes(*layout).Overlaps(axis); });
}

// Lists the job's own micro-batch size, or else the whole share and then ever smaller halves of it.
std::vector<int64_t> MicroBatchSizes(const PlanningInput& job) {
  const v1::TrainSpec& train = job.spec.train();
  std::vector<int64_t> sizes = {train.micro_batch_size()};
  if (train.has_micro_batch_size() || FindBatchStatistics(job.program.graph()) != nullptr) {
    return sizes;
  }
  const int64_t share = CeilDiv(train.batch_size(), job.spec.resources().ranks());
  for (int64_t rows = share / 2; rows > 0; rows /= 2) sizes.push_back(rows);
  return sizes;
}

struct MeshChoice {
  int model;
  bool tensor_parallel;
};

// Lists the sizes of the `model` axis, each with and without the planner's own tensor parallelism.
std::vector<MeshChoice> MeshChoices(const PlanningInput& job) {
  const v1::LayoutSpec& layout = job.spec.layout();
  const int ranks = job.spec.resources().ranks();
  const bool wants_model_axis = layout.has_mesh() || MapNames(job, MeshAxis::kModel);
  std::vector<MeshChoice> all;
  for (int model = 1; model <= ranks; ++model) {
    if (layout.has_mesh() ? model != layout.mesh().model() : ranks % model != 0) continue;
    if (model == 1 || wants_model_axis) all.push_back({model, false});
    if (model > 1) all.push_back({model, true});
  }
  const v1::Graph& graph = job.program.graph();
  const int64_t most =
      std::max<int64_t>(2, kMeshBudget / (1 + graph.nodes_size() + graph.values_size()));
  if (std::ssize(all) <= most) return all;
  // The choices that remain are evenly spaced, and include the first and the last.
  std::vector<MeshChoice> some;
  some.reserve(most);
  for (int64_t i = 0; i < most; ++i) some.push_back(all[i * (all.size() - 1) / (most - 1)]);
  return some;
}

class PlanSearch {
 public:
  explicit PlanSearch(const SearchInput& input)
      : input_(input),
        maps_data_(MapNames(input.job, MeshAxis::kData)),
        maps_model_(MapNames(input.job, MeshAxis::kModel)),
        micro_batch_sizes_(MicroBatchSizes(input.job)),
        meshes_(MeshChoices(input.job)) {}

  absl::StatusOr<Strategy> Run() {
    Candidate smallest;
    for (const Strategy& strategy : Strategies()) {
      GM_ASSIGN_OR_RETURN(const Candidate best, OnBestMesh(strategy));
      if (best.bytes <= input_.limit) return best.strategy;
      if (best.bytes < smallest.bytes) smallest = best;
    }
    return smallest.strategy;
  }

 private:
  // A smaller score is better. A plan should fit, give ranks to the axes that the map names, and
  // keep the map's tensor parallelism. After that, a map gets the largest `model` axis, and a job
  // without one gets the least communication.
  using Score = std::tuple<int64_t, bool, bool, int64_t, int, int64_t>;

  struct Candidate {
    Strategy strategy;
    int64_t bytes = INT64_MAX;
    Score score = {INT64_MAX, true, true, 0, 0, 0};
  };

  // Lists the strategies without their meshes. Those that cost less time come first.
  std::vector<Strategy> Strategies() const {
    const v1::JobSpec& spec = input_.job.spec;
    std::vector<Strategy> strategies;
    for (const bool efficient : {true, false}) {
      for (const bool checkpoints : {false, true}) {
        if (spec.train().has_recompute() && checkpoints != spec.train().recompute()) continue;
        for (const auto sharding : {Strategy::kDdp, Strategy::kZero1, Strategy::kFsdp}) {
          for (const int64_t rows : micro_batch_sizes_) {
            const bool is_efficient = rows == micro_batch_sizes_[0] || rows >= kFewestEfficientRows;
            if (efficient != is_efficient) continue;
            strategies.push_back({.ranks = spec.resources().ranks(),
                                  .sharding = sharding,
                                  .micro_batch_rows = rows,
                                  .checkpoints_activations = checkpoints});
          }
        }
      }
    }
    return strategies;
  }

  // All positive micro-batch sizes share one lowering, so the first call for one of them costs them
  // all, and later calls find their answers in `best_`.
  absl::StatusOr<Candidate> OnBestMesh(const Strategy& wanted) {
    auto& by_rows = best_[{wanted.sharding, wanted.checkpoints_activations}];
    if (by_rows.contains(wanted.micro_batch_rows)) return by_rows.at(wanted.micro_batch_rows);
    for (const MeshChoice& mesh : meshes_) {
      Strategy strategy = wanted;
      strategy.model = mesh.model;
      strategy.tensor_parallel = mesh.tensor_parallel;
      absl::StatusOr<CostModel> model = LowerWith(input_, strategy);
      GM_RETURN_IF_ERROR(model.status());
      for (const int64_t rows : micro_batch_sizes_) {
        if ((rows > 0) != (wanted.micro_batch_rows > 0)) continue;
        strategy.micro_batch_rows = rows;
        model->set_micro_batch_rows(rows);
        const Candidate candidate = Judge(strategy, *model);
        if (candidate.score < by_rows[rows].score) by_rows[rows] = candidate;
      }
    }
    return by_rows.at(wanted.micro_batch_rows);
  }

  Candidate Judge(const Strategy& strategy, const CostModel& model) const {
    const v1::Estimate estimate = model.EstimateFullestRank();
    const int64_t bytes = estimate.ranks(0).total();
    const v1::Mesh& mesh = model.plan().mesh();
    const int64_t gathered = std::ranges::count(model.plan().variables(), v1::VariablePlan::GATHER,
                                                &v1::VariablePlan::use);
    return {strategy, bytes,
            Score(bytes <= input_.limit ? 0 : bytes, maps_model_ && mesh.model() == 1,
                  maps_data_ && mesh.data() == 1, maps_model_ ? gathered : 0,
                  maps_model_ ? -mesh.model() : 0, estimate.bytes_sent_per_step())};
  }

  const SearchInput& input_;
  const bool maps_data_;
  const bool maps_model_;
  const std::vector<int64_t> micro_batch_sizes_;
  const std::vector<MeshChoice> meshes_;
  // The keys are the sharding and the activation checkpointing, and then the micro-batch size.
  std::map<std::pair<Strategy::Sharding, bool>, std::map<int64_t, Candidate>> best_;
};

}  // namespace

absl::StatusOr<CostedPlan> FindBestPlan(const SearchInput& input) {
  GM_ASSIGN_OR_RETURN(const Strategy strategy, PlanSearch(input).Run());
  GM_ASSIGN_OR_RETURN(const CostModel model, LowerWith(input, strategy));
  v1::Estimate estimate = model.EstimateFullestRank();
  if (estimate.ranks(0).total() <= input.limit) estimate = model.EstimateAllRanks();
  return CostedPlan{model.plan(), std::move(estimate)};
}

absl::StatusOr<std::string> AdviceToFit(const SearchInput& input, const CostedPlan& smallest) {
  const v1::JobSpec& spec = input.job.spec;
  const int64_t limit = input.limit;
  const v1::Estimate::Memory& needed = smallest.estimate.ranks(0);
  std::string advice =
      absl::StrCat("It would fit with ", FormatBytes(needed.total()), " for each rank");
  int64_t before = needed.total();
  for (int ranks = 2 * spec.resources().ranks(); ranks <= kMostRanks; ranks *= 2) {
    const Strategy strategy = {.ranks = ranks,
                               .model = MapNames(input.job, MeshAxis::kModel) ? ranks : 1,
                               .sharding = Strategy::kFsdp,
                               .micro_batch_rows = smallest.plan.micro_batch_rows(),
                               .checkpoints_activations = smallest.plan.recomputes()};
    GM_ASSIGN_OR_RETURN(const CostModel model, LowerWith(input, strategy));
    const int64_t total = model.EstimateFullestRank().ranks(0).total();
    if (total <= limit) {
      absl::StrAppend(&advice, ", or on ", ranks, " ranks (", FormatMesh(model.plan().mesh()),
                      ") with ", FormatBytes(limit), " each");
    }
    if (total <= limit || (ranks > 2 && total >= before)) break;
    before = total;
  }
  if (needed.total() - needed.slots() <= limit) {
    advice += ", or with an optimizer that has less state, such as sgd";
  }
  if (!HasBFloat16State(spec.optimizer()) && needed.total() - needed.slots() / 2 <= limit) {
    advice += ", or with optimizer.slot_type: bfloat16";
  }
  if (needed.total() - needed.activations() >= limit) return advice;
  const int64_t rows_at_once = smallest.plan.micro_batch_rows() > 0
                                   ? smallest.plan.micro_batch_rows()
                                   : std::ranges::max(smallest.plan.batch_rows());
  if (rows_at_once > 1) advice += ", or with a smaller batch";
  return advice + LongRowAdvice(spec, input.data, rows_at_once);
}

}  // namespace gradmesh::coordinator
