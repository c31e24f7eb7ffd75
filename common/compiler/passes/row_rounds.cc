#include "common/compiler/passes/row_rounds.h"

#include <algorithm>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/shape.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

// Larger numbers count as unknown, so that no product of two overflows.
constexpr int64_t kMostRounds = 1 << 30;

int64_t KnownRounds(int64_t rounds) { return rounds > 0 && rounds <= kMostRounds ? rounds : 0; }

Dim BatchDimensionOf(const v1::Value& value) { return ShapeOf(value)[value.row_dimension()]; }

// Returns the product of the sizes before the batch dimension, or 0 if that varies.
int64_t EntriesBeforeRows(const v1::Value& value) {
  int64_t entries = 1;
  for (int d = 0; d < value.row_dimension(); ++d) {
    const v1::Dimension& dimension = value.shape(d);
    entries = dimension.symbol().empty() ? KnownRounds(entries * KnownRounds(dimension.size())) : 0;
  }
  return entries;
}

// Follows the exporter's row rules, for a node that gives interleaved rows and does not mix them.
int64_t RoundsOfResult(const v1::Graph& graph, const v1::Node& node, const v1::Value& result,
                       const std::vector<int64_t>& rounds) {
  std::vector<int> inputs = InputsOf(node);
  const size_t all_inputs = inputs.size();
  std::erase_if(inputs, [&](int value) { return !graph.values(value).has_row_dimension(); });
  if (inputs.empty() || std::ranges::any_of(inputs, [&](int v) { return rounds[v] == 0; })) {
    return 0;
  }
  const v1::Value& first = graph.values(inputs[0]);
  if (ops::DefinitionOf(node).rows() == v1::RowRule::RESHAPE) {
    const int64_t before = EntriesBeforeRows(result);
    return before == 0 ? 0 : EntriesBeforeRows(first) * rounds[inputs[0]] / before;
  }
  if (BatchDimensionOf(first) == BatchDimensionOf(result)) return rounds[inputs[0]];
  if (ops::Is(node, {"aten.cat"})) {
    int64_t sum = 0;
    for (const int value : inputs) sum += rounds[value];
    return sum;
  }
  if (ops::Is(node, {"aten.repeat"}) && all_inputs == 1 && BatchDimensionOf(first).size > 0) {
    return rounds[inputs[0]] *
           KnownRounds(BatchDimensionOf(result).size / BatchDimensionOf(first).size);
  }
  return 0;
}

}  // namespace

std::vector<int64_t> FindRowRounds(const v1::Graph& graph) {
  std::vector<int64_t> rounds;
  rounds.reserve(graph.values_size());
  for (const v1::Value& value : graph.values()) {
    rounds.push_back(value.has_row_dimension() && !value.has_interleaved_rows() ? 1 : 0);
  }
  for (const v1::Node& node : graph.nodes()) {
    for (const int result : node.results()) {
      const v1::Value& value = graph.values(result);
      if (!value.has_row_dimension() || !value.has_interleaved_rows()) continue;
      rounds[result] = KnownRounds(RoundsOfResult(graph, node, value, rounds));
    }
  }
  return rounds;
}

}  // namespace gradmesh
