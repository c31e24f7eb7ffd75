#include "common/compiler/frontend/keyed_axes.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/compiler/frontend/apply.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

// Holds a value and one of its axes, counted from the end.
using ValueAxis = std::pair<int, int>;

// Follows values back to the features and variables that they are made from.
class ValueTracer {
 public:
  explicit ValueTracer(const v1::Graph& graph) : graph_(graph), producers_(ProducersOf(graph)) {}

  int RankOf(int value) const { return graph_.values(value).shape_size(); }

  // Returns 0 if the value lacks the axis, or its size varies.
  int64_t SizeOf(ValueAxis at) const {
    const int axis = RankOf(at.first) + at.second;
    if (axis < 0 || at.second >= 0) return 0;
    const v1::Dimension& dimension = graph_.values(at.first).shape(axis);
    return dimension.symbol().empty() ? dimension.size() : 0;
  }

  // Returns the feature whose ids the value holds, even if they were moved, padded or masked.
  // Returns an empty name if there is none.
  std::string FeatureOf(int value) const {
    while (const v1::Node* node = producers_[value]) {
      std::vector<int> inputs = InputsOf(*node);
      const auto masks =
          std::erase_if(inputs, [&](int input) { return graph_.values(input).type() == v1::BOOL; });
      std::erase_if(inputs, [&](int input) { return RankOf(input) == 0; });
      const bool keeps_ids = Copies(*node) || ops::Has(*node, v1::Trait::REARRANGES) ||
                             ops::Has(*node, v1::Trait::KEEPS_IDS) ||
                             (ops::Is(*node, {"aten.mul"}) && masks > 0);
      if (!keeps_ids || inputs.empty()) return "";
      value = inputs[0];
    }
    return graph_.values(value).feature();
  }

  // Returns the value as it was before a last axis of size 1 was dropped, if one was.
  int WithUnitAxis(int value) const {
    while (SizeOf({value, -1}) != 1 && producers_[value] != nullptr) {
      const v1::Node& node = *producers_[value];
      if (InputsOf(node).empty() ||
          !(Copies(node) || ops::Is(node, {"aten.select", "aten.sigmoid"}))) {
        break;
      }
      value = InputsOf(node)[0];
    }
    return value;
  }

  // Adds to `found` the axes of variables whose positions map one to one to those of `start`.
  void AddVariables(ValueAxis start, const KeyedAxis& key, KeyedAxes& found) const {
    std::set<ValueAxis> seen;
    for (std::vector<ValueAxis> open = {start}; !open.empty();) {
      const ValueAxis at = open.back();
      open.pop_back();
      if (SizeOf(at) != SizeOf(start) || SizeOf(at) == 0 || !seen.insert(at).second) continue;
      if (const v1::Value& value = graph_.values(at.first); value.has_variable()) {
        found[value.variable()].try_emplace(value.shape_size() + at.second, key);
      } else if (const v1::Node* node = producers_[at.first]) {
        const bool is_binary = key.role == KeyedAxis::kBinaryHead;
        std::ranges::copy(SourcesOf(*node, at.second, is_binary), std::back_inserter(open));
      }
    }
  }

 private:
  static bool Copies(const v1::Node& node) {
    return ops::DefinitionOf(node).sharding() == v1::ShardingRule::RESHAPE ||
           ops::Has(node, v1::Trait::COPIES);
  }

  // Returns the axes of a node's inputs that may become this axis of its result. The classes of a
  // binary head are swapped by negating its parameters, so the search then passes only through
  // operators for which that negates the logit.
  std::vector<ValueAxis> SourcesOf(const v1::Node& node, int axis, bool is_binary) const {
    const std::vector<int> inputs = InputsOf(node);
    std::vector<ValueAxis> sources;
    const auto take = [&](std::string_view name, int its_axis) {
      const v1::Argument& argument = ops::ArgumentOf(node, name);
      if (argument.has_value()) sources.emplace_back(argument.value(), its_axis);
    };
    if (inputs.empty()) return sources;
    const int rank = RankOf(inputs[0]);
    if (ops::Is(node, {"aten.conv1d", "aten.conv2d", "aten.conv3d"})) {
      if (axis != 1 - rank) return sources;
      take("weight", -rank);
      take("bias", -1);
    } else if (ops::Is(node, {"aten.movedim", "aten.permute", "aten.t", "aten.transpose"})) {
      sources.emplace_back(inputs[0], BeforeTransposing(node, rank, axis));
    } else if (ops::Is(node, {"gradmesh.linear", "gradmesh.convolution", "gradmesh.from_heads"})) {
      if (axis != -1) return sources;
      take("weight", HasTransposedWeight(node) ? -2 : -1);
      take("bias", -1);
    } else if (ops::Is(node, {"aten.bmm", "aten.mm"})) {
      take(axis == -1 ? "mat2" : "self", axis);
    } else if (ops::Is(node, {"aten.matmul"})) {
      take(axis == -1 ? "other" : "self", axis);
    } else if (ops::Is(node, {"aten.addmm"})) {
      take("self", axis);
      take(axis == -1 ? "mat2" : "mat1", axis);
    } else if (ops::Has(node, v1::Trait::READS_ROWS)) {
      if (axis == -1) take("table", -1);
    } else if (Copies(node) || ops::Is(node, {"aten.add", "aten.sigmoid", "gradmesh.dropout"}) ||
               (!is_binary && KeepsPositions(node))) {
      for (const int input : inputs) sources.emplace_back(input, axis);
    }
    return sources;
  }

  // Returns whether an axis that keeps its size also keeps its order.
  static bool KeepsPositions(const v1::Node& node) {
    const v1::Operator& definition = ops::DefinitionOf(node);
    return definition.sharding() == v1::ShardingRule::ELEMENTWISE ||
           definition.precision() == v1::PrecisionRule::NORMALIZATION ||
           ops::Has(node, v1::Trait::REARRANGES) || ops::Has(node, v1::Trait::KEEPS_ORDER);
  }

  static int BeforeTransposing(const v1::Node& node, int rank, int axis) {
    const auto from_end = [&](const v1::Argument& given) {
      return static_cast<int>(given.integer() < 0 ? given.integer() : given.integer() - rank);
    };
    if (ops::Is(node, {"aten.t"})) return rank < 2 ? axis : -3 - axis;
    if (ops::Is(node, {"aten.permute"})) {
      const v1::Argument::List& order = ops::ArgumentOf(node, "dims").list();
      return rank + axis >= 0 && order.items_size() == rank ? from_end(order.items(rank + axis))
                                                            : axis;
    }
    const bool swaps = ops::Is(node, {"aten.transpose"});
    const int first = from_end(ops::ArgumentOf(node, swaps ? "dim0" : "source"));
    const int second = from_end(ops::ArgumentOf(node, swaps ? "dim1" : "destination"));
    if (axis == second) return first;
    if (swaps) return axis == first ? second : axis;
    const int without = axis < second ? axis + 1 : axis;
    return without <= first ? without - 1 : without;
  }

  const v1::Graph& graph_;
  std::vector<const v1::Node*> producers_;
};

}  // namespace

std::vector<Head> FindHeads(const v1::JobSpec& spec, const v1::Graph& graph) {
  const ValueTracer tracer(graph);
  std::vector<Head> heads;
  for (const v1::LossSpec& loss : spec.losses()) {
    const auto output = graph.outputs().find(OutputOf(loss, graph));
    const bool is_binary = loss.loss().has_binary_crossentropy();
    if (output == graph.outputs().end() ||
        (!is_binary && !loss.loss().has_sparse_categorical_crossentropy())) {
      continue;
    }
    heads.insert(output->first == "logits" ? heads.begin() : heads.end(),
                 {.label = loss.label(),
                  .scores = output->second,
                  .classes = is_binary ? 2 : tracer.SizeOf({output->second, -1}),
                  .is_binary = is_binary});
  }
  for (const v1::Node& node : graph.nodes()) {
    const std::vector<int> inputs = InputsOf(node);
    const bool is_ours = ops::Is(node, {"gradmesh.sparse_categorical_crossentropy"});
    if (inputs.size() < 2 || ops::DefinitionOf(node).rows() != v1::RowRule::CLASS_LOSS) continue;
    // PyTorch has the classes in the second axis.
    const int axis = is_ours ? -1 : std::min(-1, 1 - tracer.RankOf(inputs[0]));
    Head head = {tracer.FeatureOf(inputs[1]), inputs[0], axis, tracer.SizeOf({inputs[0], axis})};
    if (!head.label.empty()) heads.push_back(std::move(head));
  }
  return heads;
}

KeyedAxes FindKeyedAxes(const v1::JobSpec& spec, const v1::Graph& graph) {
  const ValueTracer tracer(graph);
  KeyedAxes found;
  for (const v1::Node& node : graph.nodes()) {
    if (!ops::Has(node, v1::Trait::READS_ROWS)) continue;
    const std::string feature = tracer.FeatureOf(ops::ArgumentOf(node, "ids").value());
    if (feature.empty()) continue;
    tracer.AddVariables({ops::ArgumentOf(node, "table").value(), -2}, {feature}, found);
  }
  for (const v1::Layer& layer : spec.model().layers()) {
    if (layer.has_position_embedding()) found[layer.name() + "/embeddings"].try_emplace(0);
  }
  for (const Head& head : FindHeads(spec, graph)) {
    const KeyedAxis key = {head.label, head.is_binary ? KeyedAxis::kBinaryHead : KeyedAxis::kHead};
    tracer.AddVariables(
        {head.is_binary ? tracer.WithUnitAxis(head.scores) : head.scores, head.axis}, key, found);
  }
  return found;
}

}  // namespace gradmesh
