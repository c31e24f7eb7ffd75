#include "common/compiler/passes/tensor_parallel.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/shape.h"
#include "common/compiler/mesh/layout.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/passes/rearrange.h"

namespace gradmesh {
namespace {

class TensorParallelPass {
 public:
  TensorParallelPass(v1::Program program, const v1::Plan& plan)
      : plan_(plan),
        variable_of_(VariableOfValues(program)),
        trains_(NodesNeededFor(program.graph(), TrainingResults(program.graph()))),
        result_{std::move(program)},
        graph_(*result_.program.mutable_graph()) {
    nodes_.Swap(graph_.mutable_nodes());
  }

  TensorParallelProgram Run() && {
    for (position_ = 0; position_ < nodes_.size(); ++position_) {
      v1::Node node = nodes_[position_];
      if (!RewriteProjection(node) && !RewriteOnShards(node) && !RewriteLoss(node)) Keep(node);
    }
    position_ = std::max(0, position_ - 1);
    for (v1::Objective& objective : *graph_.mutable_objectives()) {
      // The executor reads these values itself, and expects whole tensors with its own rows.
      Reject(objective.losses());
      if (objective.has_sample_weight()) Reject(objective.sample_weight());
      if (objective.has_counted()) Reject(objective.counted());
      if (objective.has_eval_sample_weight()) Reject(objective.eval_sample_weight());
      if (objective.has_eval_counted()) Reject(objective.eval_counted());
      if (objective.has_mask()) Reject(objective.mask());
      if (objective.has_label()) Reject(objective.label());
      if (objective.has_prediction()) objective.set_prediction(Whole(objective.prediction()));
      if (objective.has_logits()) objective.set_logits(Whole(objective.logits()));
    }
    return std::move(result_);
  }

 private:
  // Returns the sharded dimension of an argument that is a tensor-parallel variable, or else -1.
  int SplitDimension(const v1::Argument& argument) const {
    if (!argument.has_value() || argument.value() >= std::ssize(variable_of_)) return -1;
    const int variable = variable_of_[argument.value()];
    if (variable < 0 || plan_.variables(variable).use() != v1::VariablePlan::TENSOR_PARALLEL) {
      return -1;
    }
    return DimensionShardedOver(plan_.variables(variable), MeshAxis::kModel);
  }

  bool IsSplit(int value) const { return graph_.values(value).has_split_dimension(); }
  bool HasRowsFirst(int value) const {
    const v1::Value& described = graph_.values(value);
    return described.has_row_dimension() && described.row_dimension() == 0 &&
           !described.has_interleaved_rows();
  }

  bool RewriteProjection(v1::Node& node) {
    const std::optional<Projection> projection = AsProjection(graph_, node);
    if (!projection || node.is_global()) return false;
    const int split = SplitDimension(ops::ArgumentOf(node, "weight"));
    const int input = ops::ArgumentOf(node, "x").value();
    if (split < 0 || !HasRowsFirst(input)) return false;
    v1::Argument& bias = ops::MutableArgument(node, "bias");
    const int result = node.results(0);
    // A Program states its own shapes, so the result may lack the dimension that would be sharded.
    if (!HasRowsFirst(result) || projection->activation_dimension < 1 ||
        projection->activation_dimension >= graph_.values(result).shape_size()) {
      return false;
    }

    if (split == projection->column_dimension) {
      Reject(input);
      ops::MutableArgument(node, "x").set_value(Gathered(Whole(input)));
      if (SplitDimension(bias) > 0) result_.unsupported.insert(variable_of_[bias.value()]);
      if (bias.has_value() && SplitDimension(bias) < 0) bias.set_value(PartOf(bias.value(), 0));
      EmitSplit(node, projection->activation_dimension, {ops::ArgumentOf(node, "weight").value()});
      return true;
    }
    if (split != projection->row_dimension || !IsSplit(input) ||
        graph_.values(input).split_dimension() != projection->activation_dimension) {
      return false;
    }
    if (SplitDimension(bias) >= 0) result_.unsupported.insert(variable_of_[bias.value()]);
    const v1::Argument added = std::exchange(bias, {});
    const int summed = added.has_value() ? CopyOf(result) : result;
    EmitSummed(node, summed);
    if (added.has_value()) *Emit("aten.add.Tensor", summed, result).add_arguments() = added;
    return true;
  }

  // Rewrites a node inside a region, so that each rank runs it on its own shards.
  bool RewriteOnShards(v1::Node& node) {
    std::vector<int> shards = InputsOf(node);
    std::erase_if(shards, [&](int value) { return !IsSplit(value); });
    if (shards.empty()) return false;
    const v1::Value like = graph_.values(shards[0]);
    if (ops::Is(node, {"aten.sym_size"}) && ops::ArgumentOf(node, "dim").has_integer()) {
      // A shard has the true size in every dimension but its rows and its sharded one.
      const int64_t axis =
          (ops::ArgumentOf(node, "dim").integer() + like.shape_size()) % like.shape_size();
      if (axis == 0 || axis == like.split_dimension()) return false;
      *graph_.add_nodes() = node;
      return true;
    }
    if (!MayWorkOnShards(node) ||
        !std::ranges::all_of(node.results(), [&](int value) { return HasRowsFirst(value); })) {
      return false;
    }
    v1::Node rewritten = node;
    const std::optional<int> dimension = ShardArguments(rewritten, like);
    if (dimension) EmitSplit(rewritten, *dimension, shards);
    return dimension.has_value();
  }

  // Makes a node's arguments suit the shard `like`. Returns the sharded dimension of its results,
  // or nothing if the node's ShardingRule does not cover this case.
  std::optional<int> ShardArguments(v1::Node& node, const v1::Value& like) {
    const std::vector<int> inputs = InputsOf(node);
    const auto is_alike = [&](int value) {
      const v1::Value& other = graph_.values(value);
      return IsSplit(value) && other.split_dimension() == like.split_dimension() &&
             other.shape_size() == like.shape_size();
    };
    const v1::ShardingRule::Kind rule = ops::DefinitionOf(node).sharding();
    if (rule == v1::ShardingRule::BY_HEADS) {
      if (like.split_dimension() != 1 || like.shape_size() != 4) return std::nullopt;
      for (const std::string_view name : {"query", "key", "value"}) {
        if (!is_alike(ops::ArgumentOf(node, name).value())) return std::nullopt;
      }
    } else if (rule == v1::ShardingRule::ELEMENTWISE) {
      if (graph_.values(node.results(0)).shape_size() != like.shape_size()) return std::nullopt;
      // A group with no real rows computes on zeros, and an integer division by zero throws.
      if (ops::Has(node, v1::Trait::DIVIDES) && !IsFloat(graph_.values(node.results(0)).type())) {
        return std::nullopt;
      }
    } else {
      const auto fits = [&](int value) { return is_alike(value) || IsScalar(value); };
      if (!std::ranges::all_of(inputs, fits)) return std::nullopt;
      return RearrangeShards(graph_, node, like.split_dimension(), plan_.mesh().model());
    }
    const auto fits = [&](int value) { return is_alike(value) || Broadcasts(value, like); };
    if (!std::ranges::all_of(inputs, fits)) return std::nullopt;
    for (v1::Argument& argument : *node.mutable_arguments()) {
      if (argument.has_value()) argument.set_value(BroadcastAgainst(argument.value(), like));
    }
    return like.split_dimension();
  }

  bool IsScalar(int value) const { return graph_.values(value).form() == v1::Value::SCALAR; }

  // Returns whether BroadcastAgainst can take this value.
  bool Broadcasts(int value, const v1::Value& split) const {
    v1::Argument argument;
    argument.set_value(value);
    const v1::Value& whole = graph_.values(value);
    return !IsSplit(value) && SplitDimension(argument) < 0 && !whole.is_global() &&
           (!whole.has_row_dimension() ||
            (HasRowsFirst(value) && whole.shape_size() == split.shape_size()));
  }

  // Returns the rows and the part of a whole value that match the shard `split`.
  int BroadcastAgainst(int value, const v1::Value& split) {
    if (IsSplit(value) || IsScalar(value)) return value;
    const Shape shape = ShapeOf(graph_.values(value));
    const int along =
        split.split_dimension() - (split.shape_size() - static_cast<int>(shape.size()));
    if (graph_.values(value).has_row_dimension()) value = Gathered(value);
    return along >= 0 && shape[along] != 1 ? PartOf(value, along) : value;
  }

  // Rewrites a loss over sharded logits, so that each rank computes the term of its own classes.
  bool RewriteLoss(v1::Node& node) {
    const v1::ShardingRule::Kind rule = ops::DefinitionOf(node).sharding();
    const bool has_label_per_class = rule == v1::ShardingRule::LOSS_OF_CLASS_PROBABILITIES;
    if ((!has_label_per_class && rule != v1::ShardingRule::LOSS_OF_CLASS_INDEX) ||
        !ops::ArgumentOf(node, "from_logits").flag()) {
      return false;
    }
    const v1::Value logits = graph_.values(ops::ArgumentOf(node, "x").value());
    if (!logits.has_split_dimension() || logits.split_dimension() != logits.shape_size() - 1) {
      return false;
    }
    v1::Argument& label = ops::MutableArgument(node, "label");
    const int labels = Gathered(label.value());
    label.set_value(has_label_per_class ? PartOf(labels, logits.split_dimension()) : labels);
    EmitSummed(node, node.results(0));
    return true;
  }

  // Adds a node that needs whole tensors.
  void Keep(v1::Node& node) {
    for (v1::Argument& argument : *node.mutable_arguments()) MakeWhole(argument);
    *graph_.add_nodes() = node;
  }

  void MakeWhole(v1::Argument& argument) {
    if (SplitDimension(argument) >= 0) result_.unsupported.insert(variable_of_[argument.value()]);
    if (argument.has_value()) {
      // Only evaluation may assemble a sharded value, as it does with logits for its metrics.
      if (trains_[position_]) Reject(argument.value());
      argument.set_value(Whole(argument.value()));
    }
    if (!argument.has_list()) return;
    for (v1::Argument& item : *argument.mutable_list()->mutable_items()) MakeWhole(item);
  }

  // Marks as unsupported all the weights that have made this value a shard. Each value is visited
  // once, so the pass stays linear in the size of the graph.
  void Reject(int value) {
    for (std::vector<int> open = {value}; !open.empty();) {
      const int next = open.back();
      open.pop_back();
      if (next < std::ssize(variable_of_) && variable_of_[next] >= 0 && next != value) {
        result_.unsupported.insert(variable_of_[next]);
      } else if (const auto entry = sharded_by_.extract(next)) {
        open.insert(open.end(), entry.mapped().begin(), entry.mapped().end());
      }
    }
  }

  // Returns the value with the rows of all ranks in the `model` group.
  int Gathered(int value) {
    const auto [entry, is_new] = gathered_.try_emplace(value);
    if (is_new) {
      entry->second = CopyOf(value);
      graph_.mutable_values(entry->second)->set_has_group_rows(true);
      Emit("lowered.gather_rows", value, entry->second);
    }
    return entry->second;
  }

  int PartOf(int value, int dimension) {
    const int part = CopyOf(value);
    graph_.mutable_values(part)->set_split_dimension(dimension);
    Emit("lowered.take_part", value, part);
    return part;
  }

  // Returns the value unsharded, and with this rank's rows only.
  int Whole(int value) {
    if (!IsSplit(value)) return value;
    const int padded = CopyOf(value);
    graph_.mutable_values(padded)->clear_split_dimension();
    Emit("lowered.pad_part", value, padded);
    const int whole = CopyOf(padded);
    graph_.mutable_values(whole)->clear_has_group_rows();
    Emit("lowered.scatter_rows", padded, whole);
    return whole;
  }

  void EmitSplit(const v1::Node& node, int dimension, const std::vector<int>& sources) {
    for (const int result : node.results()) {
      graph_.mutable_values(result)->set_has_group_rows(true);
      graph_.mutable_values(result)->set_split_dimension(dimension);
      sharded_by_[result] = sources;
    }
    *graph_.add_nodes() = node;
  }

  // Adds a node that gives each rank one term of `sum`, and the reduce-scatter that adds them up.
  void EmitSummed(v1::Node& node, int sum) {
    const int term = CopyOf(sum);
    graph_.mutable_values(term)->set_has_group_rows(true);
    node.set_results(0, term);
    *graph_.add_nodes() = node;
    Emit("lowered.scatter_rows", term, sum);
  }

  v1::Node& Emit(std::string_view op, int input, int result) {
    v1::Node& node = *graph_.add_nodes();
    node.set_op(op);
    node.set_scope(nodes_[position_].scope());
    node.set_origin(nodes_[position_].origin());
    node.add_arguments()->set_value(input);
    node.add_results(result);
    return node;
  }

  int CopyOf(int value) {
    v1::Value& copy = *graph_.add_values();
    copy = graph_.values(value);
    copy.clear_source();
    return graph_.values_size() - 1;
  }

  const v1::Plan& plan_;
  const std::vector<int> variable_of_;
  const std::vector<bool> trains_;
  TensorParallelProgram result_;
  v1::Graph& graph_;
  // The pass reads the graph's former nodes from here, and is at `position_` among them.
  google::protobuf::RepeatedPtrField<v1::Node> nodes_;
  int position_ = 0;
  std::map<int, int> gathered_;
  // Maps a sharded value to the weight, or the other sharded values, that made it a shard.
  std::map<int, std::vector<int>> sharded_by_;
};

}  // namespace

std::optional<Projection> AsProjection(const v1::Graph& graph, const v1::Node& node) {
  const v1::Operator& definition = ops::DefinitionOf(node);
  if (definition.sharding() != v1::ShardingRule::PROJECTION || node.results_size() != 1) {
    return std::nullopt;
  }
  const v1::Operator::Projection& rule = definition.projection();
  Projection projection = {rule.has_column_dim() ? rule.column_dim() : -1,
                           rule.has_row_dim() ? rule.row_dim() : -1, rule.activation_dim()};
  if (HasTransposedWeight(node)) std::swap(projection.column_dimension, projection.row_dimension);
  if (projection.activation_dimension < 0) {
    projection.activation_dimension += graph.values(node.results(0)).shape_size();
  }
  return projection;
}

bool MayWorkOnShards(const v1::Node& node) {
  switch (ops::DefinitionOf(node).sharding()) {
    case v1::ShardingRule::ELEMENTWISE:
    case v1::ShardingRule::RESHAPE:
    case v1::ShardingRule::TRANSPOSE:
    case v1::ShardingRule::PERMUTE:
    case v1::ShardingRule::EXPAND:
    case v1::ShardingRule::ALONG_DIM:
    case v1::ShardingRule::BY_HEADS:
      return true;
    default:
      return false;
  }
}

TensorParallelProgram ApplyTensorParallelism(v1::Program program, const v1::Plan& plan) {
  return TensorParallelPass(std::move(program), plan).Run();
}

}  // namespace gradmesh
