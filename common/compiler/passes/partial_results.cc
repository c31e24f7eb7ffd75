#include "common/compiler/passes/partial_results.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/shape.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

constexpr auto kReductionsOfRows = std::to_array<std::pair<std::string_view, PartialResults>>({
    {"aten.all", PartialResults::kMin},
    {"aten.amax", PartialResults::kMax},
    {"aten.amin", PartialResults::kMin},
    {"aten.any", PartialResults::kMax},
    {"aten.count_nonzero", PartialResults::kSum},
    {"aten.max", PartialResults::kMax},
    {"aten.mean", PartialResults::kMean},
    {"aten.min", PartialResults::kMin},
    {"aten.nansum", PartialResults::kSum},
    {"aten.sum", PartialResults::kSum},
});

bool HasRowsAt(const v1::Value& value, int64_t dimension) {
  return value.has_row_dimension() && !value.has_interleaved_rows() &&
         value.row_dimension() == dimension + (dimension < 0 ? value.shape_size() : 0);
}

// Returns whether two values pair off along these dimensions, row by row.
bool PairRows(const v1::Value& a, int64_t of_a, const v1::Value& b, int64_t of_b) {
  return HasRowsAt(a, of_a) && HasRowsAt(b, of_b) &&
         ShapeOf(a)[a.row_dimension()] == ShapeOf(b)[b.row_dimension()];
}

}  // namespace

PartialResults PartialResultsOf(const v1::Graph& graph, const v1::Node& node) {
  if (node.results_size() != 1 ||
      std::ranges::any_of(graph.values(node.results(0)).shape(), DependsOnBatchSize)) {
    return PartialResults::kNone;
  }
  const std::string_view name = ops::DefinitionOf(node).name();
  const std::vector<int> inputs = InputsOf(node);
  const auto input = [&](int position) -> const v1::Value& {
    return graph.values(inputs[position]);
  };
  for (const auto& [reduction, kind] : kReductionsOfRows) {
    if (name == reduction && inputs.size() == 1) return kind;
  }
  if ((name == "aten.mm" || name == "aten.bmm" || name == "aten.matmul") && inputs.size() == 2 &&
      PairRows(input(0), -1, input(1), std::max(0, input(1).shape_size() - 2))) {
    return PartialResults::kSum;
  }
  // Both operators take (self, dim, index, source).
  if ((name == "aten.scatter_add" || name == "aten.index_add") && inputs.size() == 3 &&
      node.arguments_size() > 1 && node.arguments(1).has_integer()) {
    const int64_t dimension = node.arguments(1).integer();
    if (PairRows(input(1), name == "aten.index_add" ? 0 : dimension, input(2), dimension)) {
      return PartialResults::kAddedToFirst;
    }
  }
  return PartialResults::kNone;
}

}  // namespace gradmesh
