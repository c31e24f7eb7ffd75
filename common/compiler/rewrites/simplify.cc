// Brings a graph into the form that the other rewrites expect.
#include <map>
#include <string>
#include <utility>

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
    } else if (node.op() == "aten.view.default" || node.op() == "aten._unsafe_view.default") {
      editor.Keep(node).set_op("aten.reshape.default");
    } else if (node.op() == "aten.sym_size.int" && editor.IsOrdinary(node) &&
               ops::ArgumentOf(node, "self").has_value()) {
      SimplifySize(node, sizes, editor);
    } else {
      editor.Keep(node);
    }
  }
}

}  // namespace gradmesh
