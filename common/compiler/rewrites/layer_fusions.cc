// Rewrites attentions, convolutions and batch norms for their faster kernels.
#include <algorithm>
#include <optional>
#include <vector>

#include "common/compiler/ops/registry.h"
#include "common/compiler/rewrites/rewrites.h"

namespace gradmesh {
namespace {

// Returns the producer of a value if it is an ordinary node of one of these operators, or null.
const v1::Node* ProducedBy(int value, std::initializer_list<std::string_view> names,
                           const GraphEditor& editor) {
  const v1::Node* node = editor.ProducerOf(value);
  const bool fits = node != nullptr && ops::Is(*node, names) && !node->is_global() &&
                    node->arguments_size() > 0 && node->arguments(0).has_value();
  return fits ? node : nullptr;
}

// Returns the keys or values of which `value` repeats each head several times in a row, or else
// `value` itself.
int BeforeRepetition(int value, const GraphEditor& editor) {
  const auto input_of = [&](int result, std::initializer_list<std::string_view> names) {
    const v1::Node* node = result < 0 ? nullptr : ProducedBy(result, names, editor);
    return node == nullptr ? -1 : node->arguments(0).value();
  };
  const int uncast = input_of(value, {"aten.to"});
  const int repeated = uncast < 0 ? value : uncast;
  const int expanded = input_of(repeated, {"aten.reshape", "aten.flatten"});
  const int single = input_of(expanded, {"aten.expand"});
  const int grouped = single < 0 ? -1 : input_of(single, {"aten.unsqueeze"});
  if (grouped < 0) return value;
  const Shape from = editor.shape(grouped);
  const Shape to = editor.shape(value);
  const Shape between = editor.shape(expanded);
  const bool fits = from.size() == 4 && to.size() == 4 && between.size() == 5 &&
                    WithoutAxis(from, 1) == WithoutAxis(to, 1) && WithoutAxis(between, 2) == from &&
                    editor.shape(single).size() == 5 && editor.shape(single)[2] == 1;
  return fits ? grouped : value;
}

void FuseAttention(const v1::Node& node, GraphEditor& editor) {
  v1::Node fused = node;
  fused.set_op("lowered.attention");
  while (fused.arguments_size() < ops::DefinitionOf(fused).arguments_size()) fused.add_arguments();
  const int key = BeforeRepetition(ops::ArgumentOf(node, "key").value(), editor);
  const int value = BeforeRepetition(ops::ArgumentOf(node, "value").value(), editor);
  if (editor.shape(key)[1] == editor.shape(value)[1]) {
    for (const auto& [name, grouped] : {std::pair{"key", key}, {"value", value}}) {
      v1::Argument& argument = ops::MutableArgument(fused, name);
      const v1::DataType type = editor.value(argument.value()).type();
      argument.set_value(grouped);
      if (editor.value(grouped).type() == type) continue;
      argument.set_value(editor.AddValueLike(grouped, type));
      editor.AddNode("aten.to.dtype", {Reading(grouped), type}, argument.value());
    }
  }
  editor.Keep(fused);
}

// Returns whether the queries, keys and values are all [B, heads, positions, size].
bool HasRowsOfHeads(const v1::Node& attention, const GraphEditor& editor) {
  const Shape query = editor.shape(ops::ArgumentOf(attention, "query").value());
  return std::ranges::all_of(std::vector{"query", "key", "value"}, [&](const char* name) {
    const v1::Value& value = editor.value(ops::ArgumentOf(attention, name).value());
    const Shape shape = ShapeOf(value);
    return shape.size() == 4 && query.size() == 4 && shape[0] == query[0] && shape[1] == query[1] &&
           value.row_dimension() == 0 && value.type() != v1::FLOAT64;
  });
}

bool TakesBatchStatistics(const v1::Node& node, const GraphEditor& editor) {
  return ops::Is(node, {"gradmesh.batch_norm"}) && editor.target().in_training &&
         editor.IsOrdinary(node) && !ops::ArgumentOf(node, "frozen").flag() &&
         !ops::ArgumentOf(node, "mask").has_value() &&
         (node.widens() || editor.value(node.results(0)).type() == v1::FLOAT32);
}

// A batch norm, with what follows it.
struct NormChain {
  const v1::Node* norm = nullptr;
  std::optional<int> residual;
  bool has_relu = false;
};

// Returns the chain that ends with a node. Its `norm` is null if there is none.
NormChain ChainEndingWith(const v1::Node& node, const GraphEditor& editor) {
  if (TakesBatchStatistics(node, editor)) return {&node};
  const bool is_relu = node.op() == "aten.relu.default";
  const bool is_sum = node.op() == "aten.add.Tensor" && InputsOf(node).size() == 2 &&
                      (node.arguments_size() < 3 || node.arguments(2).integer() == 1);
  if (!(is_relu || is_sum) || !editor.IsOrdinary(node)) return {};
  const std::vector<int> inputs = InputsOf(node);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const v1::Node* before = editor.ProducerOf(inputs[i]);
    if (before == nullptr || editor.ReadersOf(inputs[i]) != 1) {
      continue;
    }
    // A norm that is called twice must keep the order in which it updates its statistics.
    if (ops::Is(*before, {"gradmesh.batch_norm"}) &&
        editor.ReadersOf(ops::ArgumentOf(*before, "moving_mean").value()) > 1) {
      continue;
    }
    if (is_relu && !ops::Is(*before, {"aten.relu"})) {
      NormChain chain = ChainEndingWith(*before, editor);
      chain.has_relu = true;
      return chain;
    }
    if (is_sum && TakesBatchStatistics(*before, editor) &&
        editor.shape(inputs[0]) == editor.shape(inputs[1]) &&
        IsFloat(editor.value(inputs[1 - i]).type()) &&
        editor.value(inputs[1 - i]).type() != v1::FLOAT64) {
      return {before, inputs[1 - i]};
    }
  }
  return {};
}

// The shorter chains inside this one get nodes too, which nothing reads.
void FuseBatchNorm(const NormChain& chain, int result, GraphEditor& editor) {
  editor.PlaceBeside(*chain.norm);
  v1::Node& fused = editor.AddNode("lowered.batch_norm", {}, result);
  for (const char* name : {"x", "gamma", "beta", "moving_mean", "moving_variance", "axis",
                           "momentum", "epsilon", "unbiased"}) {
    *fused.add_arguments() = ops::ArgumentOf(*chain.norm, name);
  }
  *fused.add_arguments() = chain.residual ? Reading(*chain.residual).proto : v1::Argument();
  fused.add_arguments()->set_flag(chain.has_relu);
  fused.set_widens(chain.norm->widens() ||
                   (chain.residual && editor.value(*chain.residual).type() != v1::FLOAT32));
}

bool IsConvolutionOfImages(const v1::Node& node, const GraphEditor& editor) {
  return node.op() == "aten.conv2d.default" && node.arguments_size() == 7 &&
         editor.value(node.results(0)).shape_size() == 4 &&
         std::ranges::all_of(
             node.arguments().begin() + 3, node.arguments().begin() + 6,
             [](const v1::Argument& pair) { return pair.list().items_size() == 2; });
}

}  // namespace

void FuseLayers(GraphEditor& editor) {
  for (const v1::Node& node : editor.source()) {
    editor.PlaceBeside(node);
    if (ops::Is(node, {"gradmesh.attention"}) && HasRowsOfHeads(node, editor)) {
      FuseAttention(node, editor);
    } else if (IsConvolutionOfImages(node, editor)) {
      editor.Keep(node).set_op("lowered.conv2d");
    } else if (const NormChain chain = ChainEndingWith(node, editor); chain.norm != nullptr) {
      FuseBatchNorm(chain, node.results(0), editor);
    } else {
      editor.Keep(node);
    }
  }
}

}  // namespace gradmesh
