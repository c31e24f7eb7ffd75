#include "coordinator/planner/strategy.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/version.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/mesh/layout.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/optimizer/settings.h"
#include "common/compiler/passes/mixed_precision.h"
#include "common/compiler/passes/tensor_parallel.h"
#include "coordinator/planner/blocks.h"

namespace gradmesh::coordinator {
namespace {

// Below this, splitting a variable costs more in messages than it saves in memory or work.
constexpr int64_t kSmallBytes = 1 << 20;
// Large enough to use a link well, and small enough to start while backward still runs.
constexpr int64_t kBucketBytes = 8 << 20;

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
  if (strategy.thrift < Strategy::kSplitDense) {
    return Split(variable, -1, {}, "every row needs all of it, and it fits");
  }
  const auto& shape = variable.shape();
  const int dimension = shape[0] >= strategy.ranks
                            ? 0
                            : static_cast<int>(std::ranges::max_element(shape) - shape.begin());
  return Split(variable, dimension, AxisSet::All(),
               "the model does not fit with it whole on each rank");
}

bool PassesPartsOn(std::string_view op) {
  return op == ops::kAttention || ops::Has(op, ops::kElementwise) || ops::Has(op, ops::kReshapes) ||
         ops::Has(op, ops::kRearranges);
}

// A large kernel is offered by columns, or by rows if its input comes from one that is. Those that
// form no pattern drop out.
Layouts OfferTensorParallel(const v1::Program& program, Layouts layouts) {
  const std::vector<int> variable_of = VariableOfValues(program);
  std::vector<bool> is_split(program.graph().values_size());
  for (const v1::Node& node : program.graph().nodes()) {
    const std::vector<int> inputs = InputsOf(node);
    const bool takes_parts =
        std::ranges::any_of(inputs, [&](int value) -> bool { return is_split[value]; });
    for (const int result : node.results()) {
      is_split[result] = takes_parts && PassesPartsOn(node.op());
    }
    const bool is_linear = node.op() == ops::kLinear && node.arguments_size() == 4;
    if (!is_linear && node.op() != ops::kToHeads && node.op() != ops::kFromHeads) continue;
    const int v = inputs.size() < 2 ? -1 : variable_of[inputs[1]];
    if (v < 0 || layouts[v] || BytesOf(program.variables(v)) < kSmallBytes ||
        program.variables(v).shape_size() < 2) {
      continue;
    }
    const bool by_columns = is_linear ? !takes_parts : node.op() == ops::kToHeads;
    const int dimension = by_columns != (is_linear && node.arguments(3).flag());
    layouts[v] = Split(program.variables(v), dimension, MeshAxis::kModel,
                       "its activations are cheaper to move than its gradient");
    is_split[node.results(0)] = by_columns;
  }
  return layouts;
}

bool MayBeTensorParallel(const v1::Mesh& mesh, const v1::Variable& variable,
                         const v1::VariablePlan& layout) {
  if (mesh.model() == 1 || SplitAxes(layout) != MeshAxis::kModel) return false;
  return variable.shape(DimensionShardedOver(layout, MeshAxis::kModel)) >= mesh.model();
}

void ChooseVariables(const Strategy& strategy, const v1::Program& program, const Layouts& stated,
                     v1::Plan& plan) {
  const std::vector<bool> is_table = FindTables(program);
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
  // A kernel that drops out may take its partner with it.
  for (bool changed = plan.mesh().model() > 1; changed;) {
    const std::set<int> misfits = Distribute(program, plan).misfits;
    for (const int v : misfits) *plan.mutable_variables(v) = choose(v, stated[v], false);
    changed = !misfits.empty();
  }
}

// It sends no more bytes, and divides the work of the update. But it costs a message of its own.
void SplitSlots(const Strategy& strategy, const v1::JobSpec& spec, const v1::Program& program,
                v1::Plan& plan) {
  const int64_t smallest = strategy.thrift == Strategy::kFast ? kBucketBytes : kSmallBytes;
  for (int v = 0; v < program.variables_size(); ++v) {
    const v1::Variable& variable = program.variables(v);
    v1::VariablePlan& layout = *plan.mutable_variables(v);
    layout.set_split_slots(layout.use() == v1::VariablePlan::REPLICA && variable.trainable() &&
                           BytesOf(variable) >= smallest &&
                           !InitialOptimizerState(OptimizerOf(spec.optimizer(), variable)).empty());
  }
}

}  // namespace

v1::Plan PlanWith(const Strategy& strategy, const v1::JobSpec& spec, const v1::Program& program,
                  const Layouts& stated) {
  v1::Plan plan;
  plan.set_version(kPlanVersion);
  plan.mutable_mesh()->set_data(strategy.ranks / strategy.model);
  plan.mutable_mesh()->set_model(strategy.model);
  plan.set_bucket_bytes(kBucketBytes);
  plan.set_micro_batch_rows(strategy.micro_batch_rows);
  plan.set_recomputes(strategy.recomputes);
  for (int rank = 0; rank < strategy.ranks; ++rank) {
    plan.add_batch_rows(EvenShare(spec.train().batch_size(), strategy.ranks, rank).size());
  }
  ChooseVariables(strategy, program, stated, plan);
  if (strategy.ranks > 1) SplitSlots(strategy, spec, program, plan);
  // In mixed precision, a block's variables have a 16-bit copy while it runs.
  if (strategy.ranks > 1 || strategy.micro_batch_rows > 0 || strategy.recomputes ||
      ComputeType(spec.train()) != v1::FLOAT32) {
    CutBlocks(program, plan);
  }
  return plan;
}

}  // namespace gradmesh::coordinator
