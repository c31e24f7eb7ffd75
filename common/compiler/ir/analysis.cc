#include "common/compiler/ir/analysis.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "common/base/box.h"
#include "common/base/text.h"
#include "common/compiler/ir/sizes.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

void CollectValues(const v1::Argument& argument, std::vector<int>& values) {
  if (argument.has_value()) values.push_back(argument.value());
  for (const v1::Argument& item : argument.list().items()) CollectValues(item, values);
}

void ReplaceValues(v1::Argument& argument, absl::FunctionRef<int(int)> replace) {
  if (argument.has_value()) argument.set_value(replace(argument.value()));
  if (!argument.has_list()) return;
  for (v1::Argument& item : *argument.mutable_list()->mutable_items()) ReplaceValues(item, replace);
}

// Returns the inputs that a node reads in training, or in evaluation.
std::vector<int> InputsInMode(const v1::Node& node, bool in_training) {
  if (!ops::Has(node, v1::Trait::SELECTS_BY_MODE)) return InputsOf(node);
  return {ops::ArgumentOf(node, in_training ? "training" : "evaluation").value()};
}

const v1::Node* FindNeeded(const v1::Graph& graph, const RequestedValues& wanted,
                           bool (*matches)(const v1::Node&)) {
  const std::vector<bool> needed = NodesNeededFor(graph, wanted);
  for (int n = 0; n < graph.nodes_size(); ++n) {
    if (needed[n] && matches(graph.nodes(n))) return &graph.nodes(n);
  }
  return nullptr;
}

}  // namespace

std::vector<int> InputsOf(const v1::Node& node) {
  std::vector<int> values;
  for (const v1::Argument& argument : node.arguments()) CollectValues(argument, values);
  return values;
}

void ReplaceInputs(v1::Node& node, absl::FunctionRef<int(int)> replace) {
  for (v1::Argument& argument : *node.mutable_arguments()) ReplaceValues(argument, replace);
}

bool HasTransposedWeight(const v1::Node& node) {
  return ops::HasParameter(ops::DefinitionOf(node), "transposed") &&
         ops::ArgumentOf(node, "transposed").flag();
}

std::string PlaceOf(const v1::Node& node) {
  return node.scope().empty() ? "the top module" : Quoted(node.scope());
}

std::vector<const v1::Node*> ProducersOf(const v1::Graph& graph) {
  std::vector<const v1::Node*> producers(graph.values_size());
  for (const v1::Node& node : graph.nodes()) {
    for (const int result : node.results()) producers[result] = &node;
  }
  return producers;
}

std::vector<int> VariableOfValues(const v1::Program& program) {
  absl::flat_hash_map<std::string_view, int> positions;
  for (int i = 0; i < program.variables_size(); ++i) positions[program.variables(i).name()] = i;
  std::vector<int> variables;
  for (const v1::Value& value : program.graph().values()) {
    variables.push_back(value.has_variable() ? positions.at(value.variable()) : -1);
  }
  return variables;
}

RequestedValues TrainingResults(const v1::Graph& graph) {
  std::vector<int> results = DivisorResults(graph).values;
  for (const v1::Objective& objective : graph.objectives()) {
    results.push_back(objective.losses());
    if (objective.has_sample_weight()) results.push_back(objective.sample_weight());
  }
  for (const v1::Graph::Update& update : graph.updates()) results.push_back(update.result());
  results.insert(results.end(), graph.checks().begin(), graph.checks().end());
  return {std::move(results)};
}

RequestedValues DivisorResults(const v1::Graph& graph) {
  std::vector<int> results;
  for (const v1::Objective& objective : graph.objectives()) {
    if (objective.has_counted()) results.push_back(objective.counted());
  }
  return {std::move(results)};
}

RequestedValues EvaluationResults(const v1::Graph& graph) {
  std::vector<int> results;
  for (const v1::Objective& objective : graph.objectives()) {
    results.push_back(objective.losses());
    if (objective.has_eval_sample_weight()) results.push_back(objective.eval_sample_weight());
    if (objective.has_eval_counted()) results.push_back(objective.eval_counted());
    if (objective.has_mask()) results.push_back(objective.mask());
    if (objective.has_prediction()) results.push_back(objective.prediction());
    if (objective.has_logits()) results.push_back(objective.logits());
    if (objective.has_label()) results.push_back(objective.label());
  }
  results.insert(results.end(), graph.checks().begin(), graph.checks().end());
  return {std::move(results), /*in_training=*/false};
}

std::vector<bool> NodesNeededFor(const v1::Graph& graph, const RequestedValues& wanted) {
  std::vector<bool> is_read(graph.values_size());
  for (const int value : wanted.values) is_read[value] = true;
  std::vector<bool> is_given(graph.values_size());
  for (const int value : wanted.given) is_given[value] = true;
  std::vector<bool> needed(graph.nodes_size());
  for (int n = graph.nodes_size() - 1; n >= 0; --n) {
    const v1::Node& node = graph.nodes(n);
    needed[n] = std::ranges::any_of(node.results(),
                                    [&](int value) { return is_read[value] && !is_given[value]; });
    if (!needed[n]) continue;
    for (const int value : InputsInMode(node, wanted.in_training)) is_read[value] = true;
  }
  return needed;
}

const v1::Node* FindBatchStatistics(const v1::Graph& graph) {
  return FindNeeded(graph, TrainingResults(graph), [](const v1::Node& node) {
    return ops::Has(node, v1::Trait::BATCH_STATISTICS) && !ops::ArgumentOf(node, "frozen").flag();
  });
}

const v1::Node* FindRowMixing(const v1::Graph& graph) {
  const v1::Node* in_training = FindRowMixing(graph, TrainingResults(graph));
  return in_training != nullptr ? in_training : FindRowMixing(graph, EvaluationResults(graph));
}

const v1::Node* FindRowMixing(const v1::Graph& graph, const RequestedValues& wanted) {
  return FindNeeded(graph, wanted, [](const v1::Node& node) { return node.mixes_rows(); });
}

std::set<int> FindDifferentiated(const v1::Graph& graph) {
  std::set<int> reached;
  for (const v1::Objective& objective : graph.objectives()) reached.insert(objective.losses());
  const auto passes_on = [&](int value) {
    return reached.contains(value) && CanHaveGradient(graph.values(value).type());
  };
  for (const v1::Node& node : graph.nodes() | std::views::reverse) {
    if (ops::Has(node, v1::Trait::STOPS_GRADIENT) ||
        std::ranges::none_of(node.results(), passes_on)) {
      continue;
    }
    const std::vector<int> inputs = InputsInMode(node, /*in_training=*/true);
    reached.insert(inputs.begin(), inputs.end());
  }
  return reached;
}

std::multimap<std::string, int> FindLookups(const v1::Graph& graph) {
  // A reshaped value maps to the value that it was reshaped from.
  std::vector<int> source(graph.values_size());
  std::iota(source.begin(), source.end(), 0);
  std::multimap<std::string, int> lookups;
  for (const v1::Node& node : graph.nodes()) {
    if (ops::DefinitionOf(node).sharding() == v1::ShardingRule::RESHAPE &&
        !InputsOf(node).empty()) {
      source[node.results(0)] = source[InputsOf(node)[0]];
    }
    if (!ops::Has(node, v1::Trait::READS_ROWS)) continue;
    const v1::Value& ids = graph.values(source[ops::ArgumentOf(node, "ids").value()]);
    if (ids.has_feature()) lookups.emplace(ids.feature(), ops::ArgumentOf(node, "table").value());
  }
  return lookups;
}

std::vector<bool> FindEmbeddingTables(const v1::Program& program) {
  const std::vector<int> variable_of = VariableOfValues(program);
  std::vector<bool> by_rows(program.variables_size());
  std::vector<bool> whole(program.variables_size());
  for (const v1::Node& node : program.graph().nodes()) {
    const v1::Argument* const table =
        ops::Has(node, v1::Trait::READS_ROWS) ? &ops::ArgumentOf(node, "table") : nullptr;
    for (const v1::Argument& argument : node.arguments()) {
      std::vector<int> values;
      CollectValues(argument, values);
      for (const int value : values) {
        const int variable = variable_of[value];
        if (variable >= 0) (&argument == table ? by_rows : whole)[variable] = true;
      }
    }
  }
  for (const auto& [name, value] : program.graph().outputs()) {
    if (variable_of[value] >= 0) whole[variable_of[value]] = true;
  }
  for (int i = 0; i < program.variables_size(); ++i) {
    by_rows[i] = by_rows[i] && !whole[i] && program.variables(i).type() == v1::FLOAT32;
  }
  return by_rows;
}

bool DependsOnBatchSize(const v1::Dimension& dimension) {
  return std::ranges::count(NamesIn(dimension.symbol()), kRowsSymbol) > 0;
}

bool IsFloat(v1::DataType type) { return type >= v1::FLOAT32 && type <= v1::BFLOAT16; }

bool CanHaveGradient(v1::DataType type) {
  return IsFloat(type) || type == v1::COMPLEX64 || type == v1::COMPLEX128;
}

int64_t ElementBytes(v1::DataType type) {
  if (type == v1::COMPLEX128) return 16;
  if (type == v1::FLOAT64 || type == v1::INT64 || type == v1::COMPLEX64) return 8;
  if (type == v1::FLOAT16 || type == v1::BFLOAT16 || type == v1::INT16) return 2;
  return type == v1::BOOL || type == v1::UINT8 || type == v1::INT8 ? 1 : 4;
}

int64_t BytesOf(const v1::Variable& variable) {
  return Product(variable.shape()) * ElementBytes(variable.type());
}

}  // namespace gradmesh
