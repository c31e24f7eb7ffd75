#include "common/compiler/cost/estimate.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/shape.h"
#include "common/compiler/mesh/layout.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/optimizer/settings.h"
#include "common/compiler/passes/lowering.h"

namespace gradmesh {
namespace {

// What an operator keeps for its backward pass, and what it needs only for a moment.
struct Footprint {
  bool keeps_inputs = false;
  bool keeps_result = false;
  bool is_view = false;
  // In multiples of the result's size.
  double kept = 0;
  double scratch = 0;
};

Footprint FootprintOf(std::string_view op) {
  if (op == ops::kRecurrent) {
    return {.keeps_inputs = true, .keeps_result = true, .kept = 9, .scratch = 6};
  }
  if (op == ops::kBatchNorm) return {.kept = 2, .scratch = 2};
  if (op == ops::kPool) return {.keeps_inputs = true, .kept = 2};
  if (op == ops::kConvolution) return {.keeps_inputs = true, .scratch = 0.5};

  const bool is_view = ops::Has(op, ops::kReshapes) || ops::Has(op, ops::kRearranges) ||
                       op == "aten.detach.default" || op == "aten.alias.default";
  if (ops::Has(op, ops::kKeepsNothing)) return {};
  if (is_view) return {.is_view = true};
  if (ops::Has(op, ops::kKeepsResult)) return {.keeps_result = true};
  return {.keeps_inputs = true};
}

class Estimator {
 public:
  Estimator(const v1::JobSpec& spec, const v1::DataSummary& data, const v1::Program& program,
            const v1::Plan& plan)
      : spec_(spec),
        data_(data),
        plan_(plan),
        program_(Specialize(program, plan, spec.train())),
        graph_(program_.graph()),
        blocks_(Lower(program_, plan, TrainingResults(graph_))),
        variable_of_(VariableOfValues(program_)),
        micro_batches_(MicroBatchCount(plan, StepRows())),
        rows_(BatchShare(plan, CeilDiv(StepRows(), micro_batches_), 0).size()) {}

  v1::Estimate Run() {
    std::vector<double> ids(program_.variables_size());
    for (const Block& block : blocks_) CostBlock(block, ids);
    std::vector<Memory> ranks(RankCount(plan_.mesh()));
    v1::Estimate estimate;
    for (int v = 0; v < program_.variables_size(); ++v) {
      CostVariable(v, ids[v], ranks);
      const v1::Variable& variable = program_.variables(v);
      const Box shard = ShardOf(plan_.mesh(), plan_.variables(v), variable.shape(), 0);
      v1::Estimate::Variable& entry = *estimate.add_variables();
      entry.set_name(variable.name());
      entry.set_trainable(variable.trainable());
      *entry.mutable_shape() = variable.shape();
      entry.mutable_shard()->Assign(shard.shape.begin(), shard.shape.end());
    }
    const auto count = [](double bytes) { return static_cast<int64_t>(std::min(bytes, 1e18)); };
    const double activations = PeakActivations();
    for (const Memory& rank : ranks) {
      v1::Estimate::Memory& memory = *estimate.add_ranks();
      memory.set_weights(count(rank.weights + most_gathered_));
      memory.set_gradients(count(rank.gradients + most_in_flight_));
      memory.set_slots(count(rank.slots));
      memory.set_activations(count(activations));
      memory.set_total(memory.weights() + memory.gradients() + memory.slots() +
                       memory.activations());
    }
    estimate.set_bytes_sent_per_step(count(sent_));
    return estimate;
  }

 private:
  struct Memory {
    double weights = 0;
    double gradients = 0;
    double slots = 0;
  };

  static double ToOthers(double bytes, int group) { return bytes * (group - 1) / group; }

  int64_t StepRows() const {
    return std::min(spec_.train().batch_size(), std::max<int64_t>(1, data_.train_rows()));
  }

  double Elements(int id) const {
    const v1::Value& value = graph_.values(id);
    if (value.form() == v1::Value::SPARSE) {
      if (!data_.features().contains(value.feature())) return 0;
      return static_cast<double>(rows_) * data_.features().at(value.feature()).train_values() /
             data_.train_rows();
    }
    double elements = value.has_row_dimension() ? rows_ : 1;
    for (const v1::Dimension& dim : value.shape()) elements *= std::max<int64_t>(1, dim.size());
    if (value.has_group_rows()) elements *= plan_.mesh().model();
    return value.has_split_dimension() ? elements / plan_.mesh().model() : elements;
  }

  double Bytes(int id) const { return Elements(id) * ElementBytes(graph_.values(id).type()); }

  void CostBlock(const Block& block, std::vector<double>& ids) {
    for (const Instruction& instruction : block.instructions) {
      const v1::Node& node = graph_.nodes(instruction.node);
      if (node.op() == ops::kGatherRows || node.op() == ops::kScatterRows) {
        const int of_group =
            node.op() == ops::kGatherRows ? node.results(0) : node.arguments(0).value();
        sent_ += 2 * micro_batches_ * ToOthers(Bytes(of_group), plan_.mesh().model());
      } else if (ops::ReadsRows(node.op()) && variable_of_[node.arguments(0).value()] >= 0) {
        ids[variable_of_[node.arguments(0).value()]] +=
            micro_batches_ * Elements(node.arguments(1).value());
      }
    }
    double gathered = 0;
    double narrowed = 0;
    double in_flight = 0;
    for (const int value : block.variables) {
      const v1::VariablePlan& layout = plan_.variables(variable_of_[value]);
      const v1::Variable& variable = program_.variables(variable_of_[value]);
      const bool is_gathered = layout.use() == v1::VariablePlan::GATHER;
      const int group = GroupSize(plan_.mesh(), SplitAxes(layout));
      const double stored = static_cast<double>(BytesOf(variable));
      const double share = is_gathered ? 1 : 1.0 / group;
      // A block's own gradient exists beside the shard's, or beside the sum of earlier
      // micro-batches.
      if (variable.trainable() && (is_gathered || micro_batches_ > 1)) in_flight += stored * share;
      if (Bytes(value) < stored) {
        if (variable.trainable()) in_flight += Bytes(value) * share;
        if (!is_gathered) narrowed += Bytes(value) * share;
      }
      if (!is_gathered) continue;
      gathered += Bytes(value);
      sent_ += micro_batches_ * ToOthers((&block == &blocks_.back() ? 1 : 2) * Bytes(value) +
                                             (variable.trainable() ? stored : 0),
                                         group);
    }
    // The next block's variables arrive while this one runs.
    most_gathered_ =
        std::max(most_gathered_, narrowed + gathered + std::exchange(last_gathered_, gathered));
    most_in_flight_ = std::max(most_in_flight_, in_flight);
  }

  void CostVariable(int v, double ids, std::vector<Memory>& ranks) {
    const v1::Variable& variable = program_.variables(v);
    const v1::VariablePlan& layout = plan_.variables(v);
    const int partners = GroupSize(plan_.mesh(), SplitAxes(layout));
    const int copies = RankCount(plan_.mesh()) / partners;
    const bool is_table = layout.use() == v1::VariablePlan::ROUTE;
    const double read =
        is_table ? 4.0 * std::min<double>(ids, variable.shape(0)) * variable.shape(1) : 0;
    const double slots =
        std::ssize(InitialOptimizerState(OptimizerOf(spec_.optimizer(), variable))) *
        (HasBFloat16State(spec_.optimizer()) ? 0.5 : 1);
    const bool keeps_best = spec_.train().early_stopping().restore_best();
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      const double bytes =
          static_cast<double>(ShardOf(plan_.mesh(), layout, variable.shape(), rank).elements()) *
          ElementBytes(variable.type());
      ranks[rank].weights += (keeps_best ? 2 : 1) * bytes;
      if (!variable.trainable()) continue;
      ranks[rank].slots += slots * bytes / (layout.split_slots() ? copies : 1);
      // A table's rows are sent, received and summed, each in a buffer of its own.
      ranks[rank].gradients += is_table ? read * (ranks.size() == 1 ? 1 : 1 + 2 * copies) : bytes;
    }
    sent_ += ToOthers(read, partners);
    if (!variable.trainable()) return;
    const double shard = static_cast<double>(BytesOf(variable)) / partners;
    sent_ += is_table ? ToOthers(read, partners) + std::min(read, shard) * (copies - 1)
                      : 2 * ToOthers(shard, copies);
  }

  bool IsNarrow(int value) const { return ElementBytes(graph_.values(value).type()) == 2; }

  // The float32 copies that a node works on for a moment. A CPU may need them for any product.
  double Widened(const v1::Node& node) const {
    if (!node.widens() &&
        (!ops::Has(node.op(), ops::kProduct) || spec_.resources().device() == "cuda")) {
      return 0;
    }
    std::vector<int> values = InputsOf(node);
    values.push_back(node.results(0));
    double bytes = 0;
    for (const int value : values) bytes += IsNarrow(value) ? 2 * Bytes(value) : 0;
    return bytes;
  }

  // The fused kernel never holds all the scores, but it takes no dropout, and only one of two
  // masks.
  Footprint AttentionFootprint(const v1::Node& node) const {
    Footprint footprint = {.keeps_inputs = true, .keeps_result = true};
    const Shape values = ShapeOf(graph_.values(node.arguments(2).value()));
    const bool drops = node.arguments(4).real() > 0;
    if (values.size() == 4 &&
        (drops || (node.arguments(3).has_value() && node.arguments(5).flag()))) {
      const double scores =
          static_cast<double>(values[2].size) / std::max<int64_t>(1, values[3].size);
      footprint.kept = 2 * scores;
      footprint.scratch = 2.5 * scores;
    }
    return footprint;
  }

  // The most at any node: all that is kept so far, and the values or gradients around that node.
  double PeakActivations() const {
    std::vector<int> storage(graph_.values_size());
    std::iota(storage.begin(), storage.end(), 0);
    std::set<int> kept;
    double kept_bytes = 0;
    const auto keep = [&](int value) {
      if (graph_.values(storage[value]).source_case() == v1::Value::SOURCE_NOT_SET &&
          kept.insert(storage[value]).second) {
        kept_bytes += Bytes(storage[value]);
      }
    };
    double peak = 0;
    std::vector<int> edges;
    for (const Block& block : blocks_) {
      if (plan_.recomputes()) {
        kept.clear();
        kept_bytes = 0;
        for (const int value : edges) keep(value);
        edges.insert(edges.end(), block.outputs.begin(), block.outputs.end());
      }
      for (const Instruction& instruction : block.instructions) {
        const v1::Node& node = graph_.nodes(instruction.node);
        const Footprint footprint = node.op() == ops::kAttention && node.arguments_size() == 7
                                        ? AttentionFootprint(node)
                                        : FootprintOf(node.op());
        const std::vector<int> inputs = InputsOf(node);
        if (footprint.is_view && !inputs.empty()) {
          for (const int value : node.results()) storage[value] = storage[inputs[0]];
          continue;
        }
        const double result = Bytes(node.results(0));
        double around = result * (1 + footprint.scratch) + Widened(node);
        for (const int value : inputs) {
          if (graph_.values(value).source_case() == v1::Value::SOURCE_NOT_SET) {
            around += Bytes(value);
          }
          if (footprint.keeps_inputs) keep(value);
        }
        if (footprint.keeps_result) keep(node.results(0));
        // What an operator keeps of its own making stays in the type that it computes in.
        kept_bytes +=
            footprint.kept * result * (IsNarrow(node.results(0)) && Widened(node) > 0 ? 2 : 1);
        peak = std::max(peak, kept_bytes + around);
      }
    }
    for (int id = 0; id < graph_.values_size(); ++id) {
      if (graph_.values(id).has_feature()) peak += (kBatchesAhead + 1) * micro_batches_ * Bytes(id);
    }
    return peak;
  }

  const v1::JobSpec& spec_;
  const v1::DataSummary& data_;
  const v1::Plan& plan_;
  const v1::Program program_;
  const v1::Graph& graph_;
  const std::vector<Block> blocks_;
  const std::vector<int> variable_of_;
  const int64_t micro_batches_;
  const int64_t rows_;
  double sent_ = 0;
  double most_gathered_ = 0;
  double last_gathered_ = 0;
  double most_in_flight_ = 0;
};

}  // namespace

v1::Estimate EstimateCost(const v1::JobSpec& spec, const v1::DataSummary& data,
                          const v1::Program& program, const v1::Plan& plan) {
  return Estimator(spec, data, program, plan).Run();
}

}  // namespace gradmesh
