#include "common/compiler/frontend/weight_checks.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/variable_names.h"

namespace gradmesh {
namespace {

// BERT's pretraining heads have 9 tensors, counting the pooler.
constexpr int kMostTensorsOfHeads = 10;

// Returns the variables upstream of any layer that has a `loaded` variable. Only the first use of a
// loaded variable counts, since a tied output layer would put a whole new head upstream.
std::set<std::string> VariablesBefore(const v1::Graph& graph, std::set<std::string> loaded) {
  std::vector<bool> leads_there(graph.values_size());
  for (const v1::Node& node : graph.nodes()) {
    const std::vector<int> inputs = InputsOf(node);
    size_t first_uses = 0;
    for (const int input : inputs) first_uses += loaded.erase(graph.values(input).variable());
    for (const int input : inputs) {
      if (first_uses > 0 && !graph.values(input).has_variable()) leads_there[input] = true;
    }
  }
  std::set<std::string> names;
  for (int n = graph.nodes_size() - 1; n >= 0; --n) {
    const v1::Node& node = graph.nodes(n);
    if (std::ranges::none_of(node.results(), [&](int id) { return leads_there[id]; })) continue;
    for (const int input : InputsOf(node)) {
      leads_there[input] = true;
      names.insert(graph.values(input).variable());
    }
  }
  return names;
}

// Pairs variables with unused tensors of their shapes, each tensor once.
std::vector<std::pair<const v1::Variable*, std::string>> MatchByShape(
    const std::vector<const v1::Variable*>& variables, const TensorShapes& unused) {
  std::multimap<std::vector<int64_t>, std::string> by_shape;
  for (const auto& [name, shape] : unused) by_shape.emplace(shape, name);
  std::vector<std::pair<const v1::Variable*, std::string>> matches;
  for (const v1::Variable* variable : variables) {
    auto match = by_shape.extract({variable->shape().begin(), variable->shape().end()});
    if (!match.empty()) matches.emplace_back(variable, std::move(match.mapped()));
  }
  return matches;
}

absl::Status Unmatched(const std::string& variable, const std::string& tensor) {
  return BadInput("the body of the model would start without these weights: they lack ",
                  Quoted(variable), ", while no variable takes their ", Quoted(tensor),
                  ". Give the layers the names that the weights have");
}

}  // namespace

absl::Status CheckWeights(const v1::ModelSpec& model, const v1::Program& program,
                          const v1::Prepared& prepared, std::vector<std::string>& warnings) {
  std::map<std::string, const v1::Variable*> saved;
  std::vector<std::string> saved_names;
  for (const v1::Variable& weight : prepared.weights()) {
    saved[weight.name()] = &weight;
    saved_names.push_back(weight.name());
  }
  const std::string files = absl::StrJoin(model.weights(), ", ");
  std::vector<std::string> missing;
  for (const v1::Variable& variable : program.variables()) {
    const std::vector<std::string> names = StoredNamesOf(variable);
    if (names.empty()) continue;
    const std::string name = Quoted(variable.name());
    const auto found =
        std::ranges::find_if(names, [&](const std::string& each) { return saved.contains(each); });
    if (found != names.end()) {
      const v1::DataType type = saved[*found]->type();
      if (type == v1::DATA_TYPE_UNSPECIFIED || (IsFloat(variable.type()) && !IsFloat(type))) {
        return BadInput(files, ": ", name, " is quantised, or of a type that is not supported; ",
                        "save it as float32, float16 or bfloat16");
      }
      if (std::ranges::equal(saved[*found]->shape(), variable.shape())) continue;
      return BadInput(files, ": ", name, " has the shape ", FormatShape(saved[*found]->shape()),
                      ", but the model needs ", FormatShape(variable.shape()));
    }
    if (model.weights().empty()) {
      if (variable.has_fill()) continue;
      return BadInput("the variable ", name, " has no initializer, so the model needs weights");
    }
    if (model.strict() || !variable.has_fill()) {
      return BadInput(files, ": the variable ", name, " is missing; ",
                      Suggest(variable.name(), saved_names),
                      variable.has_fill() ? ". To initialise it, set model.strict to false" : "");
    }
    missing.push_back(name);
  }
  if (!missing.empty()) {
    warnings.push_back("these variables are initialised, because the weights lack them: " +
                       absl::StrJoin(missing, ", "));
  }
  return absl::OkStatus();
}

absl::Status CheckBodyIsLoaded(const v1::Program& program, const TensorShapes& offered,
                               const TensorShapes& supplied) {
  TensorShapes unused = offered;
  std::set<std::string> loaded;
  std::vector<const v1::Variable*> fresh;
  for (const v1::Variable& variable : program.variables()) {
    const std::vector<std::string> names = StoredNamesOf(variable);
    size_t found = 0;
    for (const std::string& name : names) found += unused.erase(name);
    if (names.empty() || !IsFloat(variable.type()) || supplied.contains(variable.name())) continue;
    if (found > 0) {
      loaded.insert(variable.name());
    } else {
      fresh.push_back(&variable);
    }
  }
  if (fresh.empty() || unused.empty()) return absl::OkStatus();
  const auto matches = MatchByShape(fresh, unused);
  if (matches.size() > std::max<size_t>(loaded.size(), kMostTensorsOfHeads) ||
      (loaded.empty() && !matches.empty())) {
    return Unmatched(matches[0].first->name(), matches[0].second);
  }
  if (loaded.empty()) return Unmatched(fresh[0]->name(), unused.begin()->first);

  // A variable upstream of a loaded layer is not part of a head. It may be part of an adapter, but
  // few of those have the shape of an unused tensor. So the weights are refused if more than half
  // of the bytes of such variables have one.
  const std::set<std::string> before = VariablesBefore(program.graph(), loaded);
  std::erase_if(fresh, [&](const v1::Variable* each) { return !before.contains(each->name()); });
  const auto inner_matches = MatchByShape(fresh, unused);
  int64_t balance = 0;
  for (const v1::Variable* variable : fresh) balance -= BytesOf(*variable);
  for (const auto& [variable, tensor] : inner_matches) balance += 2 * BytesOf(*variable);
  return balance > 0 ? Unmatched(inner_matches[0].first->name(), inner_matches[0].second)
                     : absl::OkStatus();
}

}  // namespace gradmesh
