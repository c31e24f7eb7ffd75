#include "common/compiler/passes/stages.h"

#include <algorithm>

#include "common/compiler/ops/registry.h"
#include "common/compiler/passes/global_batch.h"

namespace gradmesh {
namespace {

// Returns, for each value, the most exchanges on any path of needed nodes to it.
std::vector<int> DepthsOfValues(const v1::Graph& graph, const std::vector<bool>& needed) {
  std::vector<int> depths(graph.values_size());
  for (int n = 0; n < graph.nodes_size(); ++n) {
    if (!needed[n]) continue;
    const v1::Node& node = graph.nodes(n);
    int depth = 0;
    for (const int value : InputsOf(node)) depth = std::max(depth, depths[value]);
    for (const int result : node.results()) depths[result] = depth + (IsExchange(node) ? 1 : 0);
  }
  return depths;
}

// Returns, for each value, whether it lies on a differentiable path from a trained variable to a
// loss.
std::vector<bool> FindValuesWithGradients(const v1::Program& program) {
  const v1::Graph& graph = program.graph();
  const std::set<int> reached = FindDifferentiated(graph);
  std::vector<bool> found;
  for (const int variable : VariableOfValues(program)) {
    found.push_back(variable >= 0 && program.variables(variable).trainable());
  }
  for (const v1::Node& node : graph.nodes()) {
    if (ops::Has(node, v1::Trait::STOPS_GRADIENT) ||
        std::ranges::none_of(InputsOf(node), [&](int value) -> bool { return found[value]; })) {
      continue;
    }
    for (const int result : node.results()) {
      found[result] = reached.contains(result) && CanHaveGradient(graph.values(result).type());
    }
  }
  return found;
}

// Returns the stages with their exchanges and their results.
std::vector<Stage> FindStages(const v1::Graph& graph, const RequestedValues& wanted) {
  const std::vector<bool> needed = NodesNeededFor(graph, wanted);
  const std::vector<int> depths = DepthsOfValues(graph, needed);
  std::vector<Stage> stages;
  // A global node has made each of these values, and only nodes of its stage have read it so far.
  std::vector<bool> is_internal(graph.values_size());
  const auto expose = [&](int value) {
    if (is_internal[value]) stages[depths[value]].results.push_back(value);
    is_internal[value] = false;
  };
  for (int n = 0; n < graph.nodes_size(); ++n) {
    if (!needed[n]) continue;
    const v1::Node& node = graph.nodes(n);
    const int depth = depths[node.results(0)];
    for (const int value : InputsOf(node)) {
      if (!node.is_global() || depths[value] != depth) expose(value);
    }
    if (!node.is_global() && !IsExchange(node)) continue;
    if (depth >= std::ssize(stages)) stages.resize(depth + 1);
    if (IsExchange(node)) stages[depth].exchanges.push_back(n);
    for (const int result : node.results()) is_internal[result] = node.is_global();
  }
  for (const int value : wanted.values) expose(value);
  return stages;
}

}  // namespace

Schedule LowerInStages(const v1::Program& program, const v1::Plan& plan,
                       const RequestedValues& wanted) {
  const v1::Graph& graph = program.graph();
  Schedule schedule = {Lower(program, plan, wanted), FindStages(graph, wanted)};
  if (schedule.stages.empty()) return schedule;
  const std::vector<bool> has_gradient = FindValuesWithGradients(program);
  std::vector<int> given;
  const auto lower = [&](const std::vector<int>& values) {
    return Lower(program, plan, {values, wanted.in_training, given});
  };
  for (Stage& stage : schedule.stages) {
    std::vector<int> terms;
    std::vector<int> differentiated_terms;
    for (const int n : stage.exchanges) {
      const int total = graph.nodes(n).results(0);
      terms.push_back(graph.nodes(n).arguments(0).value());
      if (!has_gradient[total]) continue;
      stage.differentiated.insert(total);
      differentiated_terms.push_back(terms.back());
    }
    stage.term_blocks = lower(terms);
    stage.gradient_blocks = lower(differentiated_terms);
    for (const int n : stage.exchanges) given.push_back(graph.nodes(n).results(0));
    stage.global_blocks = lower(stage.results);
    given.insert(given.end(), stage.results.begin(), stage.results.end());
  }
  schedule.local_blocks = lower(wanted.values);
  return schedule;
}

int ExchangeDepth(const v1::Graph& graph, const RequestedValues& wanted) {
  const std::vector<int> depths = DepthsOfValues(graph, NodesNeededFor(graph, wanted));
  return depths.empty() ? 0 : std::ranges::max(depths);
}

}  // namespace gradmesh
