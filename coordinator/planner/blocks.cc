#include "coordinator/planner/blocks.h"

#include <algorithm>
#include <numeric>

#include "common/compiler/ir/analysis.h"

namespace gradmesh::coordinator {
namespace {

// Returns, for each node, the size of the dense variables that it uses, in units of one bucket.
std::vector<double> WeightsOfNodes(const v1::Program& program, const v1::Plan& plan) {
  const std::vector<int> variable_of = VariableOfValues(program);
  std::vector<double> weights;
  for (const v1::Node& node : program.graph().nodes()) {
    double& buckets = weights.emplace_back();
    for (const int value : InputsOf(node)) {
      const int variable = variable_of[value];
      if (variable >= 0 && plan.variables(variable).use() != v1::VariablePlan::ROUTE) {
        buckets += static_cast<double>(BytesOf(program.variables(variable))) / plan.bucket_bytes();
      }
    }
  }
  return weights;
}

// Starts a new block at the next use of a variable, once a block has a bucket's worth of them.
void CutByWeights(const std::vector<double>& weights, v1::Plan& plan) {
  double held = 0;
  for (int n = 0; n < std::ssize(weights); ++n) {
    if (weights[n] > 0 && held >= 1) {
      plan.add_block_starts(n);
      held = 0;
    }
    held += weights[n];
  }
}

// Counts, for each node and one row of the batch, the elements of the node's results and the
// elements that would cross a cut just before the node.
struct Activations {
  std::vector<double> made;
  std::vector<double> crossing;
};

Activations ActivationsOf(const v1::Graph& graph) {
  const std::vector<bool> needed = NodesNeededFor(graph, TrainingResults(graph));
  std::vector<int> last_user(graph.values_size());
  for (int n = 0; n < graph.nodes_size(); ++n) {
    for (const int value : InputsOf(graph.nodes(n))) {
      if (needed[n]) last_user[value] = n;
    }
  }
  Activations found = {std::vector<double>(graph.nodes_size()),
                       std::vector<double>(graph.nodes_size() + 1)};
  for (int n = 0; n < graph.nodes_size(); ++n) {
    for (const int value : graph.nodes(n).results()) {
      if (!needed[n] || !graph.values(value).has_row_dimension()) continue;
      double elements = 1;
      for (const v1::Dimension& dim : graph.values(value).shape()) {
        elements *= std::max<int64_t>(1, dim.size());
      }
      found.made[n] += elements;
      found.crossing[n + 1] += elements;
      found.crossing[std::max(n, last_user[value]) + 1] -= elements;
    }
  }
  std::partial_sum(found.crossing.begin(), found.crossing.end(), found.crossing.begin());
  return found;
}

// Activation checkpointing keeps only what crosses a cut, so each block ends where that is least.
// The search for that place starts when the block is full, and ends when it is kFullest times full,
// so that it spans at least one layer of large weights.
void CutWhereNarrow(const v1::Graph& graph, const std::vector<double>& weights, v1::Plan& plan) {
  constexpr double kMostBlocks = 32;
  constexpr double kFullest = 4;
  const auto [made, crossing] = ActivationsOf(graph);
  const double quota = std::max(1.0, std::accumulate(made.begin(), made.end(), 0.0) / kMostBlocks);
  for (int start = 0; start < graph.nodes_size();) {
    double held = 0;
    double largest = 1;
    double activations = 0;
    int best = graph.nodes_size();
    for (int n = start; n < graph.nodes_size(); ++n) {
      const double fullness = std::max(held, activations / quota);
      if (fullness >= 1 && (best == graph.nodes_size() || crossing[n] < crossing[best])) best = n;
      held += weights[n];
      largest = std::max(largest, weights[n]);
      activations += made[n];
      if (best < graph.nodes_size() && weights[n] > 0 &&
          std::max(held / largest, activations / quota) > kFullest) {
        break;
      }
    }
    start = best;
    if (start < graph.nodes_size()) plan.add_block_starts(start);
  }
}

}  // namespace

void CutBlocks(const v1::Program& program, v1::Plan& plan) {
  const std::vector<double> weights = WeightsOfNodes(program, plan);
  if (plan.recomputes()) {
    CutWhereNarrow(program.graph(), weights, plan);
  } else {
    CutByWeights(weights, plan);
  }
}

}  // namespace gradmesh::coordinator
