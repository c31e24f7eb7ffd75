#include "common/compiler/passes/tensor_parallel.h"

#include <algorithm>
#include <map>
#include <optional>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/shape.h"
#include "common/compiler/mesh/layout.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/passes/rearrange.h"

namespace gradmesh {
namespace {

// A node whose arguments are an input, a kernel and a bias.
struct Projection {
  // The dimensions of the kernel that it may be split along, or -1.
  int column_dimension;
  int row_dimension;
  // The dimension of the activation that is split then.
  int activation_dimension;
};

std::optional<Projection> AsProjection(const v1::Graph& graph, const v1::Node& node) {
  if (node.arguments_size() < 3 || !node.arguments(0).has_value() ||
      !node.arguments(1).has_value() || node.results_size() != 1) {
    return std::nullopt;
  }
  if (node.op() == ops::kToHeads) return Projection{1, -1, 1};
  if (node.op() == ops::kFromHeads) return Projection{-1, 0, 1};
  if (node.op() != ops::kLinear) return std::nullopt;
  const bool transposed = node.arguments().rbegin()->flag();
  return Projection{!transposed, transposed, graph.values(node.results(0)).shape_size() - 1};
}

class Rewriter {
 public:
  Rewriter(const v1::Program& program, const v1::Plan& plan)
      : source_(program.graph()),
        plan_(plan),
        variable_of_(VariableOfValues(program)),
        trains_(NodesNeededFor(source_, TrainingResults(source_))),
        result_{program},
        graph_(*result_.program.mutable_graph()) {
    graph_.clear_nodes();
  }

  Distributed Run() && {
    for (origin_ = 0; origin_ < source_.nodes_size(); ++origin_) {
      v1::Node node = source_.nodes(origin_);
      node.set_origin(origin_);
      if (!RewriteProjection(node) && !RewriteOnParts(node) && !RewriteLoss(node)) Keep(node);
    }
    origin_ = std::max(0, origin_ - 1);
    for (v1::Objective& objective : *graph_.mutable_objectives()) {
      Reject(objective.losses());
      if (objective.has_prediction()) objective.set_prediction(Whole(objective.prediction()));
      if (objective.has_logits()) objective.set_logits(Whole(objective.logits()));
    }
    return std::move(result_);
  }

 private:
  // The dimension that a tensor-parallel variable is split along; else -1.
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
    const std::optional<Projection> projection = AsProjection(source_, node);
    const int split = projection ? SplitDimension(node.arguments(1)) : -1;
    const int input = split < 0 ? 0 : node.arguments(0).value();
    if (split < 0 || !HasRowsFirst(input)) return false;
    const int kernel = variable_of_[node.arguments(1).value()];
    const int result = node.results(0);
    v1::Argument& bias = *node.mutable_arguments(2);

    if (split == projection->column_dimension) {
      Reject(input);
      node.mutable_arguments(0)->set_value(Gathered(Whole(input)));
      if (SplitDimension(bias) > 0) result_.misfits.insert(variable_of_[bias.value()]);
      if (bias.has_value() && SplitDimension(bias) < 0) bias.set_value(PartOf(bias.value(), 0));
      EmitSplit(node, projection->activation_dimension, {kernel});
      return true;
    }
    if (split != projection->row_dimension || !IsSplit(input) ||
        graph_.values(input).split_dimension() != projection->activation_dimension) {
      return false;
    }
    if (SplitDimension(bias) >= 0) result_.misfits.insert(variable_of_[bias.value()]);
    const v1::Argument added = std::exchange(bias, {});
    const int summed = added.has_value() ? CopyOf(result) : result;
    EmitSummed(node, summed);
    if (added.has_value()) *Emit("aten.add.Tensor", summed, result).add_arguments() = added;
    return true;
  }

  // Operators that work on each part by itself.
  bool RewriteOnParts(v1::Node& node) {
    const std::vector<int> inputs = InputsOf(node);
    const auto first = std::ranges::find_if(inputs, [&](int value) { return IsSplit(value); });
    if (first == inputs.end()) return false;
    const v1::Value like = graph_.values(*first);
    const auto is_alike = [&](int value) {
      const v1::Value& other = graph_.values(value);
      return IsSplit(value) && other.split_dimension() == like.split_dimension() &&
             other.shape_size() == like.shape_size();
    };
    if (ops::AtenName(node.op()) == "sym_size" && node.arguments_size() == 2) {
      const int64_t axis = (node.arguments(1).integer() + like.shape_size()) % like.shape_size();
      if (axis == 0 || axis == like.split_dimension()) return false;
      *graph_.add_nodes() = node;
      return true;
    }
    if (!std::ranges::all_of(node.results(), [&](int value) { return HasRowsFirst(value); })) {
      return false;
    }

    v1::Node rewritten = node;
    std::optional<int> dimension = like.split_dimension();
    if (ops::Has(node.op(), ops::kReshapes) || ops::Has(node.op(), ops::kRearranges)) {
      const auto fits = [&](int value) { return is_alike(value) || IsScalar(value); };
      if (!std::ranges::all_of(inputs, fits)) return false;
      dimension = RearrangeParts(graph_, rewritten, *dimension, plan_.mesh().model());
      if (!dimension) return false;
    } else {
      const bool is_by_heads = node.op() == ops::kAttention && dimension == 1 &&
                               like.shape_size() == 4 && inputs.size() >= 3 &&
                               std::all_of(inputs.begin(), inputs.begin() + 3, is_alike);
      const bool is_elementwise = ops::Has(node.op(), ops::kElementwise) &&
                                  graph_.values(node.results(0)).shape_size() == like.shape_size();
      const auto fits = [&](int value) { return is_alike(value) || Broadcasts(value, like); };
      if ((!is_by_heads && !is_elementwise) || !std::ranges::all_of(inputs, fits)) return false;
      for (v1::Argument& argument : *rewritten.mutable_arguments()) {
        if (argument.has_value()) argument.set_value(Beside(argument.value(), like));
      }
    }
    std::set<int> kernels;
    for (const int value : inputs) {
      kernels.insert(kernels_of_[value].begin(), kernels_of_[value].end());
    }
    EmitSplit(rewritten, *dimension, kernels);
    return true;
  }

  bool IsScalar(int value) const { return graph_.values(value).form() == v1::Value::SCALAR; }

  // Whether Beside takes it.
  bool Broadcasts(int value, const v1::Value& split) const {
    v1::Argument argument;
    argument.set_value(value);
    const v1::Value& whole = graph_.values(value);
    return !IsSplit(value) && SplitDimension(argument) < 0 &&
           (!whole.has_row_dimension() ||
            (HasRowsFirst(value) && whole.shape_size() == split.shape_size()));
  }

  // A value as it broadcasts against a split one.
  int Beside(int value, const v1::Value& split) {
    if (IsSplit(value) || IsScalar(value)) return value;
    const Shape shape = ShapeOf(graph_.values(value));
    const int along =
        split.split_dimension() - (split.shape_size() - static_cast<int>(shape.size()));
    if (graph_.values(value).has_row_dimension()) value = Gathered(value);
    return along >= 0 && shape[along] != 1 ? PartOf(value, along) : value;
  }

  // Each rank finds what its classes add to the loss.
  bool RewriteLoss(v1::Node& node) {
    if ((node.op() != ops::kSparseCrossentropy && node.op() != ops::kCrossentropy) ||
        node.arguments_size() != 3 || !node.arguments(2).flag()) {
      return false;
    }
    const v1::Value logits = graph_.values(node.arguments(0).value());
    if (!logits.has_split_dimension() || logits.split_dimension() != logits.shape_size() - 1) {
      return false;
    }
    const int labels = Gathered(node.arguments(1).value());
    node.mutable_arguments(1)->set_value(
        node.op() == ops::kCrossentropy ? PartOf(labels, logits.split_dimension()) : labels);
    EmitSummed(node, node.results(0));
    return true;
  }

  void Keep(v1::Node& node) {
    for (v1::Argument& argument : *node.mutable_arguments()) MakeWhole(argument);
    *graph_.add_nodes() = node;
  }

  void MakeWhole(v1::Argument& argument) {
    if (SplitDimension(argument) >= 0) result_.misfits.insert(variable_of_[argument.value()]);
    if (argument.has_value()) {
      // An evaluation may want split logits whole, for its metrics.
      if (trains_[origin_]) Reject(argument.value());
      argument.set_value(Whole(argument.value()));
    }
    if (!argument.has_list()) return;
    for (v1::Argument& item : *argument.mutable_list()->mutable_items()) MakeWhole(item);
  }

  void Reject(int value) {
    result_.misfits.insert(kernels_of_[value].begin(), kernels_of_[value].end());
  }

  int Gathered(int value) {
    const auto [entry, is_new] = gathered_.try_emplace(value);
    if (is_new) {
      entry->second = CopyOf(value);
      graph_.mutable_values(entry->second)->set_has_group_rows(true);
      Emit(ops::kGatherRows, value, entry->second);
    }
    return entry->second;
  }

  int PartOf(int value, int dimension) {
    const int part = CopyOf(value);
    graph_.mutable_values(part)->set_split_dimension(dimension);
    Emit(ops::kTakePart, value, part);
    return part;
  }

  int Whole(int value) {
    if (!IsSplit(value)) return value;
    const int padded = CopyOf(value);
    graph_.mutable_values(padded)->clear_split_dimension();
    Emit(ops::kPadPart, value, padded);
    const int whole = CopyOf(padded);
    graph_.mutable_values(whole)->clear_has_group_rows();
    Emit(ops::kScatterRows, padded, whole);
    return whole;
  }

  void EmitSplit(const v1::Node& node, int dimension, const std::set<int>& kernels) {
    for (const int result : node.results()) {
      graph_.mutable_values(result)->set_has_group_rows(true);
      graph_.mutable_values(result)->set_split_dimension(dimension);
      kernels_of_[result] = kernels;
    }
    *graph_.add_nodes() = node;
  }

  // `node` gives each rank one term of `sum`.
  void EmitSummed(v1::Node& node, int sum) {
    const int term = CopyOf(sum);
    graph_.mutable_values(term)->set_has_group_rows(true);
    node.set_results(0, term);
    *graph_.add_nodes() = node;
    Emit(ops::kScatterRows, term, sum);
  }

  v1::Node& Emit(std::string_view op, int input, int result) {
    v1::Node& node = *graph_.add_nodes();
    node.set_op(op);
    node.set_scope(source_.nodes(origin_).scope());
    node.set_origin(origin_);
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

  const v1::Graph& source_;
  const v1::Plan& plan_;
  const std::vector<int> variable_of_;
  const std::vector<bool> trains_;
  Distributed result_;
  v1::Graph& graph_;
  int origin_ = 0;
  std::map<int, int> gathered_;
  // For each split value, the kernels that made it so.
  std::map<int, std::set<int>> kernels_of_;
};

}  // namespace

Distributed Distribute(const v1::Program& program, const v1::Plan& plan) {
  return Rewriter(program, plan).Run();
}

}  // namespace gradmesh
