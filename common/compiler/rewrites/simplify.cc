// Brings a graph into the form that the other rewrites expect.
#include <map>
#include <string>
#include <utility>

#include <vector>
#include "common/compiler/ops/registry.h"
#include "common/compiler/rewrites/rewrites.h"

namespace gradmesh {
namespace {

// Maps the symbol of a dynamic dimension to a feature that has it, and to its position there.
using FeatureSizes = std::map<std::string, std::pair<int, int>>;

FeatureSizes FindFeatureSizes(const GraphEditor& editor) {
  FeatureSizes sizes;
  for (const int id : editor.features()) {
    const v1::Value& value = editor.value(id);
    for (int d = 0; d < value.shape_size(); ++d) {
      if (!value.shape(d).symbol().empty()) sizes.try_emplace(value.shape(d).symbol(), id, d);
    }
  }
  return sizes;
}

// A size that is read from an activation would keep all of that activation's positions alive.
void SimplifySize(const v1::Node& node, const FeatureSizes& sizes, GraphEditor& editor) {
  const Shape shape = editor.shape(ops::ArgumentOf(node, "self").value());
  const auto dimension = DimensionArgument(ops::ArgumentOf(node, "dim"), std::ssize(shape));
  const auto found = dimension ? sizes.find(shape[*dimension].symbol) : sizes.end();
  if (found == sizes.end()) {
    editor.Keep(node);
    return;
  }
  editor.AddNode(node.op(), {Reading(found->second.first), found->second.second}, node.results(0));
}

// Returns whether a node is PyTorch's cross-entropy of a matrix with many classes, and has neither
// class weights, a reduction nor smoothing.
bool IsPlainCrossEntropy(const v1::Node& node, const GraphEditor& editor) {
  const std::vector<int> inputs = InputsOf(node);
  if (node.op() != "aten.cross_entropy_loss.default" || inputs.size() != 2 ||
      node.arguments_size() < 5 || !editor.IsOrdinary(node)) {
    return false;
  }
  const Shape logits = editor.shape(inputs[0]);
  const auto is_zero = [](const v1::Argument& number) {
    return number.integer() == 0 && number.real() == 0;
  };
  return logits.size() == 2 && logits[1].size >= kLeastFusedClasses &&
         editor.value(inputs[1]).type() == v1::INT64 && node.arguments(4).has_integer() &&
         is_zero(node.arguments(3)) && (node.arguments_size() == 5 || is_zero(node.arguments(5)));
}

// With the ignored labels as a mask, only the other tokens need logits.
void SimplifyCrossEntropy(const v1::Node& node, GraphEditor& editor) {
  const std::vector<int> inputs = InputsOf(node);
  const auto like = [&](int value, v1::DataType type) { return editor.AddValueLike(value, type); };
  const int counts = like(inputs[1], v1::BOOL);
  const int labels = like(inputs[1], v1::INT64);
  const int losses = like(node.results(0), editor.value(node.results(0)).type());
  editor.AddNode("aten.ne.Scalar", {Reading(inputs[1]), node.arguments(4).integer()}, counts);
  editor.AddNode("aten.mul.Tensor", {Reading(inputs[1]), Reading(counts)}, labels);
  editor
      .AddNode("gradmesh.sparse_categorical_crossentropy",
               {Reading(inputs[0]), Reading(labels), true}, losses)
      .set_widens(node.widens());
  editor.AddNode("aten.where.ScalarOther", {Reading(counts), Reading(losses), 0}, node.results(0));
}

}  // namespace

void Simplify(GraphEditor& editor) {
  const FeatureSizes sizes = FindFeatureSizes(editor);
  for (const v1::Node& node : editor.source()) {
    editor.PlaceBeside(node);
    if (ops::Has(node, v1::Trait::SELECTS_BY_MODE)) {
      const int chosen =
          ops::ArgumentOf(node, editor.target().in_training ? "training" : "evaluation").value();
      v1::Node& copy = editor.AddNode("aten.alias.default", {Reading(chosen)}, node.results(0));
      copy.set_widens(node.widens());
      copy.set_is_global(node.is_global());
    } else if (node.op() == "aten.sym_size.int" && editor.IsOrdinary(node) &&
               ops::ArgumentOf(node, "self").has_value()) {
      SimplifySize(node, sizes, editor);
    } else if (IsPlainCrossEntropy(node, editor)) {
      SimplifyCrossEntropy(node, editor);
    } else {
      editor.Keep(node);
    }
  }
}

}  // namespace gradmesh
