// Rewrites the way from a model's last linear layer to its cross-entropy.
#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "common/compiler/ops/registry.h"
#include "common/compiler/rewrites/rewrites.h"

namespace gradmesh {
namespace {

bool IsCrossEntropyOfLogits(const v1::Node& node, const GraphEditor& editor) {
  return ops::Is(node, {"gradmesh.sparse_categorical_crossentropy"}) &&
         ops::ArgumentOf(node, "from_logits").flag() && editor.IsOrdinary(node) &&
         editor.value(node.results(0)).type() == v1::FLOAT32;
}

// Returns whether a node only reshapes vectors of logits, or gives them more precision.
bool KeepsLogits(const v1::Node& node, const GraphEditor& editor) {
  const std::vector<int> inputs = InputsOf(node);
  const bool is_copy = ops::IsAten(node.op()) && ops::Has(node, v1::Trait::COPIES) &&
                       !ops::Has(node, v1::Trait::STOPS_GRADIENT);
  if (inputs.empty() || !(is_copy || IsReshape(node))) return false;
  const Shape from = editor.shape(inputs[0]);
  const Shape to = editor.shape(node.results(0));
  const v1::DataType type = editor.value(node.results(0)).type();
  return !from.empty() && !to.empty() && from.back() == to.back() &&
         (type == v1::FLOAT32 || type == editor.value(inputs[0]).type());
}

// Returns the node that computes a cross-entropy's logits, if nothing else reads them.
const v1::Node* SourceOfLogits(const v1::Node& loss, const GraphEditor& editor) {
  for (int value = ops::ArgumentOf(loss, "x").value();;) {
    const v1::Node* node = editor.ProducerOf(value);
    if (node == nullptr || editor.ReadersOf(value) != 1 || !editor.IsOrdinary(*node)) {
      return nullptr;
    }
    if (!KeepsLogits(*node, editor)) return node;
    value = InputsOf(*node)[0];
  }
}

// Returns whether a node takes the first positions of each row of [B, T, classes].
bool DropsLastPositions(const v1::Node& node, const GraphEditor& editor) {
  if (node.op() != "aten.slice.Tensor" || node.arguments_size() < 4) return false;
  const Shape shape = editor.shape(node.arguments(0).value());
  const v1::Argument& start = node.arguments(2);
  return shape.size() == 3 && shape[0] == Dim::Rows() &&
         DimensionArgument(node.arguments(1), 3) == 1 && !start.has_value() &&
         start.integer() == 0 && (node.arguments_size() == 4 || node.arguments(4).integer() == 1);
}

void PadLabels(const v1::Node& loss, int logits, v1::Objective& objective, GraphEditor& editor) {
  const Shape positions = WithoutAxis(editor.shape(logits), -1);
  const int sized = editor.FeatureOfLength(positions[1]).value_or(logits);
  const int rows = editor.AddNumber("aten.sym_size.int", {Reading(sized), 0});
  const int length = editor.AddNumber("aten.sym_size.int", {Reading(sized), 1});
  const auto padded = [&](int value) {
    const v1::DataType type = editor.value(value).type();
    const int shorter = editor.Add(
        "aten.reshape.default", {Reading(value), std::vector<Arg>{Reading(rows), -1}},
        {positions[0], Dim(positions[1].size, "U1(" + positions[1].ToString() + ")")}, type);
    const int own_length = editor.AddNumber("aten.sym_size.int", {Reading(shorter), 1});
    const int missing =
        editor.AddNumber("gradmesh.arithmetic", {"sub", Reading(length), Reading(own_length)});
    return editor.Add("aten.constant_pad_nd.default",
                      {Reading(shorter), std::vector<Arg>{0, Reading(missing)}}, positions, type);
  };
  const int labels = padded(ops::ArgumentOf(loss, "label").value());
  const int weights = padded(*editor.SampleWeightOf(objective));
  const int losses =
      editor.Add(loss.op(), {Reading(logits), Reading(labels), true}, positions, v1::FLOAT32);
  editor.graph().mutable_nodes()->rbegin()->set_widens(editor.value(logits).type() != v1::FLOAT32);
  editor.ReplaceLosses(objective, losses, weights);
}

// Returns the linear layer that a node can be fused with, or null.
const v1::Node* OutputLayerOf(const v1::Node& loss, const GraphEditor& editor) {
  if (!IsCrossEntropyOfLogits(loss, editor)) return nullptr;
  const v1::Node* linear = SourceOfLogits(loss, editor);
  if (linear == nullptr || !ops::Is(*linear, {"gradmesh.linear"}) || linear->widens()) {
    return nullptr;
  }
  const Shape logits = editor.shape(linear->results(0));
  const bool has_matrix =
      editor.value(ops::ArgumentOf(*linear, "weight").value()).shape_size() == 2;
  const bool is_wide = logits.size() > 1 && logits.back().size >= kLeastFusedClasses;
  return has_matrix && is_wide && editor.value(linear->results(0)).type() != v1::FLOAT64 ? linear
                                                                                         : nullptr;
}

void AddOutputLayer(const v1::Node& loss, std::optional<int> objective, GraphEditor& editor) {
  const std::optional<int> weights =
      objective ? editor.SampleWeightOf(editor.graph().objectives(*objective)) : std::nullopt;
  v1::Node& fused = editor.AddNode("lowered.linear_crossentropy", {}, loss.results(0));
  *fused.mutable_arguments() = OutputLayerOf(loss, editor)->arguments();
  *fused.add_arguments() = ops::ArgumentOf(loss, "label");
  *fused.add_arguments() = Arg(objective.value_or(-1)).proto;
  *fused.add_arguments() = weights ? Reading(*weights).proto : v1::Argument();
  fused.set_scope(loss.scope());
}

}  // namespace

void PadShiftedLabels(GraphEditor& editor) {
  for (const v1::Node& node : editor.source()) editor.Keep(node);
  for (v1::Objective& objective : *editor.graph().mutable_objectives()) {
    if (!editor.MayReplaceLosses(objective)) continue;
    const v1::Node* loss = editor.ProducerOf(objective.losses());
    if (loss == nullptr || !IsCrossEntropyOfLogits(*loss, editor)) continue;
    const v1::Node* slice = SourceOfLogits(*loss, editor);
    if (slice == nullptr || !DropsLastPositions(*slice, editor)) continue;
    editor.PlaceBeside(*editor.source().rbegin());
    PadLabels(*loss, slice->arguments(0).value(), objective, editor);
  }
}

void FuseOutputLayers(GraphEditor& editor) {
  // A node that knows its gradient reads the sample weights, and so goes to the graph's end.
  std::map<int, const v1::Node*> by_objective;
  for (const v1::Node& node : editor.source()) {
    editor.PlaceBeside(node);
    if (OutputLayerOf(node, editor) == nullptr) {
      editor.Keep(node);
    } else if (const std::optional<int> objective = editor.SoleObjectiveOf(node.results(0))) {
      by_objective[*objective] = &node;
    } else {
      AddOutputLayer(node, std::nullopt, editor);
    }
  }
  for (const auto& [objective, loss] : by_objective) AddOutputLayer(*loss, objective, editor);
}

}  // namespace gradmesh
