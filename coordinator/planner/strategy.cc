#include "coordinator/planner/strategy.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/version.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/mesh/layout.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/passes/global_batch.h"
#include "common/compiler/passes/mixed_precision.h"
#include "common/compiler/passes/tensor_parallel.h"
#include "coordinator/planner/blocks.h"

namespace gradmesh::coordinator {
namespace {

// Below this size, sharding a variable costs more in messages than it saves in memory or work.
constexpr int64_t kSmallBytes = 1 << 20;
// A bucket of gradients is large enough to use a link well, and small enough that its all-reduce
// starts while the backward pass still runs.
constexpr int64_t kBucketBytes = 8 << 20;

// Returns a layout that shards one dimension over `axes`, or a replicated one for dimension -1.
v1::VariablePlan Split(const v1::Variable& variable, int dimension, AxisSet axes,
                       std::string_view reason) {
  v1::VariablePlan layout = ReplicatedLayout(variable.shape_size());
  if (dimension >= 0) ShardDimension(layout, dimension, axes);
  layout.set_reason(reason);
  return layout;
}

v1::VariablePlan ChooseLayout(const Strategy& strategy, const v1::Variable& variable,
                              bool is_table) {
  if (strategy.ranks == 1) return Split(variable, -1, {}, "there is one rank");
  if (BytesOf(variable) < kSmallBytes) {
    return Split(variable, -1, {}, "too small to be worth splitting");
  }
  if (is_table) {
    return Split(variable, 0, AxisSet::All(), "a large table, of which a step reads few rows");
  }
  if (strategy.sharding < Strategy::kFsdp) {
    return Split(variable, -1, {}, "every row needs all of it, and it fits");
  }
  const auto& shape = variable.shape();
  const int dimension = shape[0] >= strategy.ranks
                            ? 0
                            : static_cast<int>(std::ranges::max_element(shape) - shape.begin());
  return Split(variable, dimension, AxisSet::All(),
               "the model does not fit with it whole on each rank");
}

// Proposes tensor parallelism for every large weight: row parallel if its input comes from a
// column-parallel one, and else column parallel. ChooseVariables withdraws the proposals that form
// no complete region.
Layouts OfferTensorParallel(const v1::Program& program, Layouts layouts) {
  const std::vector<int> variable_of = VariableOfValues(program);
  std::vector<bool> is_split(program.graph().values_size());
  for (const v1::Node& node : program.graph().nodes()) {
    const std::vector<int> inputs = InputsOf(node);
    const bool takes_parts =
        std::ranges::any_of(inputs, [&](int value) -> bool { return is_split[value]; });
    for (const int result : node.results()) {
      is_split[result] = takes_parts && MayWorkOnShards(node);
    }
    const std::optional<Projection> projection = AsProjection(program.graph(), node);
    const int v = projection ? variable_of[ops::ArgumentOf(node, "weight").value()] : -1;
    if (v < 0 || layouts[v] || BytesOf(program.variables(v)) < kSmallBytes ||
        program.variables(v).shape_size() < 2) {
      continue;
    }
    const bool by_columns =
        projection->column_dimension >= 0 && (projection->row_dimension < 0 || !takes_parts);
    layouts[v] = Split(program.variables(v),
                       by_columns ? projection->column_dimension : projection->row_dimension,
                       MeshAxis::kModel, "its activations are cheaper to move than its gradient");
    is_split[node.results(0)] = by_columns;
  }
  return layouts;
}

bool MayBeTensorParallel(const v1::Mesh& mesh, const v1::Variable& variable,
                         const v1::VariablePlan& layout) {
  if (mesh.model() == 1 || SplitAxes(layout) != MeshAxis::kModel) return false;
  return variable.shape(DimensionShardedOver(layout, MeshAxis::kModel)) >= mesh.model();
}

// Gives each variable of the plan its layout and its use.
void ChooseVariables(const Strategy& strategy, const v1::Program& program, const Layouts& stated,
                     v1::Plan& plan) {
  const std::vector<bool> is_table = FindEmbeddingTables(program);
  const auto choose = [&](int v, const std::optional<v1::VariablePlan>& given,
                          bool may_be_parallel) {
    const v1::Variable& variable = program.variables(v);
    v1::VariablePlan layout = given ? *given : ChooseLayout(strategy, variable, is_table[v]);
    layout.set_name(variable.name());
    if (is_table[v]) {
      layout.set_use(v1::VariablePlan::ROUTE);
    } else if (GroupSize(plan.mesh(), SplitAxes(layout)) == 1) {
      layout.set_use(v1::VariablePlan::REPLICA);
    } else if (may_be_parallel && MayBeTensorParallel(plan.mesh(), variable, layout)) {
      layout.set_use(v1::VariablePlan::TENSOR_PARALLEL);
    } else {
      layout.set_use(v1::VariablePlan::GATHER);
      if (given) layout.set_reason(layout.reason() + "; that is no tensor-parallel pattern");
    }
    return layout;
  };
  const Layouts offered = strategy.tensor_parallel ? OfferTensorParallel(program, stated) : stated;
  for (int v = 0; v < program.variables_size(); ++v) {
    *plan.add_variables() = choose(v, offered[v], true);
  }
  // A weight that leaves a region may take its partners with it. Real models settle in a few
  // rounds. A longer chain, which only shared weights can form, gives up tensor parallelism.
  constexpr int kMostRounds = 8;
  for (int round = 0; plan.mesh().model() > 1; ++round) {
    const std::set<int> unsupported =
        ApplyTensorParallelism(ApplyGlobalBatch(program), plan).unsupported;
    if (unsupported.empty()) break;
    for (int v = 0; v < program.variables_size(); ++v) {
      if (unsupported.contains(v) || round == kMostRounds) {
        *plan.mutable_variables(v) = choose(v, stated[v], false);
      }
    }
  }
}

// ZeRO-1 sends no more bytes than DDP, and divides the work of the update. But it costs a
// collective for each variable, so small variables are left out.
void ShardOptimizerState(const Strategy& strategy, const PlanningInput& input, v1::Plan& plan) {
  const int64_t smallest = strategy.sharding == Strategy::kDdp ? kBucketBytes : kSmallBytes;
  for (int v = 0; v < input.program.variables_size(); ++v) {
    const v1::Variable& variable = input.program.variables(v);
    v1::VariablePlan& layout = *plan.mutable_variables(v);
    layout.set_split_slots(layout.use() == v1::VariablePlan::REPLICA && variable.trainable() &&
                           BytesOf(variable) >= smallest && input.state_counts[v] > 0);
  }
}

}  // namespace

v1::Plan PlanWith(const Strategy& strategy, const PlanningInput& input) {
  const v1::JobSpec& spec = input.spec;
  v1::Plan plan;
  plan.set_version(kPlanVersion);
  plan.set_device(input.device);
  plan.mutable_mesh()->set_data(strategy.ranks / strategy.model);
  plan.mutable_mesh()->set_model(strategy.model);
  plan.set_bucket_bytes(kBucketBytes);
  plan.set_micro_batch_rows(strategy.micro_batch_rows);
  plan.set_recomputes(strategy.checkpoints_activations);
  for (int rank = 0; rank < strategy.ranks; ++rank) {
    plan.add_batch_rows(EvenShare(spec.train().batch_size(), strategy.ranks, rank).size());
  }
  ChooseVariables(strategy, input.program, input.stated, plan);
  if (strategy.ranks > 1) ShardOptimizerState(strategy, input, plan);
  // One rank needs blocks only to save memory. In mixed precision they do, since a block's
  // variables have a 16-bit copy only while it runs.
  if (strategy.ranks > 1 || strategy.micro_batch_rows > 0 || strategy.checkpoints_activations ||
      ComputeType(spec.train()) != v1::FLOAT32) {
    CutBlocks(input.program, plan);
  }
  return plan;
}

}  // namespace gradmesh::coordinator
