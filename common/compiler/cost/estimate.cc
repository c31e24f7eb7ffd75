#include "common/compiler/cost/estimate.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/compiler/cost/activation_memory.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/mesh/layout.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/optimizer/settings.h"
#include "common/compiler/passes/global_batch.h"
#include "common/compiler/passes/stages.h"

namespace gradmesh {
namespace {

// Returns the share of a tensor that leaves a rank in an all-gather or a reduce-scatter.
double ShareSent(int group_size) { return (group_size - 1.0) / group_size; }

int64_t WholeBytes(double bytes) { return std::llround(std::min(bytes, 1e18)); }

}  // namespace

CostModel::CostModel(const v1::JobSpec& spec, const v1::DataSummary& data,
                     const v1::Program& program, const std::vector<int>& state_counts,
                     v1::Plan plan)
    : program_(program),
      plan_(std::move(plan)),
      step_rows_(std::min(spec.train().batch_size(), std::max<int64_t>(1, data.train_rows()))) {
  const int weight_copies = spec.train().early_stopping().restore_best() ? 2 : 1;
  for (int v = 0; v < program.variables_size(); ++v) {
    const v1::Variable& variable = program.variables(v);
    const v1::VariablePlan& layout = plan_.variables(v);
    const auto bytes = static_cast<double>(ElementBytes(variable.type()));
    VariableCost& cost = variables_.emplace_back();
    cost.shards = GroupSize(plan_.mesh(), SplitAxes(layout));
    cost.elements_on_first_rank = ShardOf(plan_.mesh(), layout, variable.shape(), 0).elements();
    cost.weight_bytes = weight_copies * bytes;
    if (!variable.trainable()) continue;
    if (layout.use() != v1::VariablePlan::ROUTE) cost.gradient_bytes = bytes;
    cost.state_bytes = state_counts[v] * bytes / (HasBFloat16State(spec.optimizer()) ? 2 : 1);
  }

  const bool on_cpu = plan_.device() == v1::CPU;
  const v1::Program specialized = Specialize(program, plan_, spec.train());
  const v1::Program training = Compile(specialized, spec.train(), {.on_cpu = on_cpu});
  const v1::Graph& graph = training.graph();
  const std::vector<Block> blocks = Lower(training, plan_, TrainingResults(graph));
  const ValueSizes sizes(graph, data, plan_.mesh(), step_rows_);
  CostBlocks(training, blocks, sizes);
  if (exchanged_per_step_ > 0) exchange_depth_ = ExchangeDepth(graph, TrainingResults(graph));
  activations_ = ActivationBytes(graph, blocks, sizes,
                                 {.checkpoints_activations = plan_.recomputes(), .on_cpu = on_cpu});
  // Training may never hold all logits, but an evaluation does for its metrics, and they make two
  // more tensors of that size.
  for (const v1::Objective& objective : graph.objectives()) {
    if (objective.has_prediction() && !objective.metrics().empty() && data.eval_rows() > 0) {
      activations_.push_back(sizes.Bytes(objective.prediction()) * 3);
    }
  }
  for (int id = 0; id < graph.values_size(); ++id) {
    if (graph.values(id).has_feature()) input_bytes_ += sizes.Bytes(id);
  }
}

void CostModel::CostBlocks(const v1::Program& compiled, const std::vector<Block>& blocks,
                           const ValueSizes& sizes) {
  const v1::Graph& graph = compiled.graph();
  const std::vector<int> variable_of = VariableOfValues(compiled);
  for (const Block& block : blocks) {
    for (const Instruction& instruction : block.instructions) {
      const v1::Node& node = graph.nodes(instruction.node);
      if (ops::Has(node, v1::Trait::COLLECTIVE)) {
        // The tensor with the rows of the whole group moves forward, and its gradient moves back.
        const int input = ops::ArgumentOf(node, "x").value();
        const int of_group =
            graph.values(node.results(0)).has_group_rows() ? node.results(0) : input;
        sent_per_micro_batch_ += sizes.Bytes(of_group) * (2 * ShareSent(plan_.mesh().model()));
      } else if (IsExchange(node)) {
        // An all-reduce sends twice as much as an all-gather, and the gradient moves back likewise.
        const int total = node.results(0);
        exchanged_per_step_ += sizes.Bytes(total).At(0) * ShareSent(RankCount(plan_.mesh())) *
                               (ops::Is(node, {"lowered.reduce_batch"}) ? 2 : 1) *
                               (CanHaveGradient(graph.values(total).type()) ? 2 : 1);
      } else if (ops::Has(node, v1::Trait::READS_ROWS)) {
        const int table = variable_of[ops::ArgumentOf(node, "table").value()];
        const int ids = ops::ArgumentOf(node, "ids").value();
        if (table >= 0) variables_[table].ids += sizes.Elements(ids);
      }
    }
    BlockCost& cost = blocks_.emplace_back();
    for (const int value : block.variables) {
      const int v = variable_of[value];
      const bool is_trained = program_.variables(v).trainable();
      const bool is_gathered = plan_.variables(v).use() == v1::VariablePlan::GATHER;
      const auto stored = static_cast<double>(BytesOf(program_.variables(v)));
      const double used = sizes.Bytes(value).At(1);
      const int parts = is_gathered ? 1 : variables_[v].shards;
      if (is_trained) (is_gathered ? cost.gradients : cost.accumulated_gradients) += stored / parts;
      if (used < stored && is_trained) cost.gradients += used / parts;
      if (used < stored && !is_gathered) cost.cast += used / parts;
      if (!is_gathered) continue;
      cost.gathered += used;
      // Every block but the last gathers its weights again for the backward pass.
      const double moved = (&block == &blocks.back() ? 1 : 2) * used + (is_trained ? stored : 0);
      sent_per_micro_batch_.fixed += moved * ShareSent(variables_[v].shards);
    }
  }
}

v1::Estimate CostModel::EstimateFullestRank() const { return EstimateRanks(1); }

v1::Estimate CostModel::EstimateAllRanks() const {
  v1::Estimate estimate = EstimateRanks(RankCount(plan_.mesh()));
  for (int v = 0; v < program_.variables_size(); ++v) {
    const v1::Variable& variable = program_.variables(v);
    const Box shard = ShardOf(plan_.mesh(), plan_.variables(v), variable.shape(), 0);
    v1::Estimate::Variable& entry = *estimate.add_variables();
    entry.set_name(variable.name());
    entry.set_trainable(variable.trainable());
    *entry.mutable_shape() = variable.shape();
    entry.mutable_shard()->Assign(shard.shape.begin(), shard.shape.end());
  }
  return estimate;
}

v1::Estimate CostModel::EstimateRanks(int ranks) const {
  const int64_t micro_batches = MicroBatchCount(plan_, step_rows_);
  const int64_t rows = BatchShare(plan_, CeilDiv(step_rows_, micro_batches), 0).size();
  const auto per_step = [&](SizeByRows size) {
    return static_cast<double>(micro_batches) * size.At(rows);
  };

  struct Bytes {
    double weights = 0;
    double gradients = 0;
    double state = 0;
  };
  // `common` is the same on every rank, and `own` comes from shards whose sizes differ.
  Bytes common;
  std::vector<Bytes> own(ranks);
  double gathered_before = 0;
  for (const BlockCost& block : blocks_) {
    // The next block's weights arrive while this one runs.
    common.weights = std::max(common.weights, block.cast + block.gathered + gathered_before);
    gathered_before = block.gathered;
    common.gradients = std::max(
        common.gradients, block.gradients + (micro_batches > 1 ? block.accumulated_gradients : 0));
  }

  const int world_size = RankCount(plan_.mesh());
  const int passes = micro_batches > 1 ? 1 + exchange_depth_ : 1;
  double sent = exchanged_per_step_ + passes * per_step(sent_per_micro_batch_);
  for (int v = 0; v < program_.variables_size(); ++v) {
    const v1::Variable& variable = program_.variables(v);
    const v1::VariablePlan& layout = plan_.variables(v);
    const VariableCost& cost = variables_[v];
    const int replicas = world_size / cost.shards;
    const auto hold = [&](Bytes& bytes, int64_t count) {
      const auto elements = static_cast<double>(count);
      bytes.weights += elements * cost.weight_bytes;
      bytes.gradients += elements * cost.gradient_bytes;
      bytes.state += elements * cost.state_bytes / (layout.split_slots() ? replicas : 1);
    };
    if (ranks == 1 || cost.elements_on_first_rank * cost.shards == Product(variable.shape())) {
      hold(common, cost.elements_on_first_rank);
    } else {
      const std::vector<int64_t> sizes = ShardSizes(plan_.mesh(), layout, variable.shape());
      for (int rank = 0; rank < ranks; ++rank) hold(own[rank], sizes[rank]);
    }

    const double shard = static_cast<double>(BytesOf(variable)) / cost.shards;
    if (layout.use() != v1::VariablePlan::ROUTE) {
      if (variable.trainable()) sent += 2 * shard * ShareSent(replicas);
      continue;
    }
    const double read =
        4.0 * std::min<double>(per_step(cost.ids), variable.shape(0)) * variable.shape(1);
    sent += read * ShareSent(cost.shards);
    if (!variable.trainable()) continue;
    sent += read * ShareSent(cost.shards) + std::min(read, shard) * (replicas - 1);
    // The gradients of a table's rows are sent, received and summed, each in a buffer of its own.
    common.gradients += read * (world_size == 1 ? 1 : 1 + 2 * replicas);
  }

  double activations = 0;
  for (const SizeByRows bytes : activations_) activations = std::max(activations, bytes.At(rows));
  activations += (kBatchesAhead + 1) * per_step(input_bytes_);

  v1::Estimate estimate;
  for (const Bytes& rank : own) {
    v1::Estimate::Memory& memory = *estimate.add_ranks();
    memory.set_weights(WholeBytes(common.weights + rank.weights));
    memory.set_gradients(WholeBytes(common.gradients + rank.gradients));
    memory.set_slots(WholeBytes(common.state + rank.state));
    memory.set_activations(WholeBytes(activations));
    memory.set_total(memory.weights() + memory.gradients() + memory.slots() + memory.activations());
  }
  estimate.set_bytes_sent_per_step(WholeBytes(sent));
  return estimate;
}

}  // namespace gradmesh
