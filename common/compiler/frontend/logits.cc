#include "common/compiler/frontend/logits.h"

#include <algorithm>
#include <initializer_list>
#include <set>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

// What is known of a value's range. A result has the last kind that any of its inputs has, unless
// its operator says otherwise.
enum class Kind {
  // Data and constants, which no weights have touched.
  kPlain,
  // Weights that are not trained, or a buffer.
  kFrozen,
  kProbabilities,
  // From -1 to 1.
  kSigned,
  kScores,
};

bool IsOneOf(const v1::Node& node, std::initializer_list<std::string_view> aten_names) {
  return std::ranges::count(aten_names, ops::AtenName(node.op())) > 0;
}

bool HasNumber(const v1::Node& node, int position, double least, double most) {
  if (position >= node.arguments_size()) return false;
  const v1::Argument& given = node.arguments(position);
  const double number = given.real() + static_cast<double>(given.integer());
  return (given.has_real() || given.has_integer()) && number >= least && number <= most;
}

// Whether a node divides x by its sum or its L1 norm, with or without a guard against 0.
bool Normalizes(const v1::Node& node, const std::vector<const v1::Node*>& makers) {
  const std::vector<int> inputs = InputsOf(node);
  if (!IsOneOf(node, {"div"}) || inputs.size() != 2) return false;
  const v1::Node* divisor = makers[inputs[1]];
  while (divisor != nullptr && !InputsOf(*divisor).empty() &&
         IsOneOf(*divisor, {"add", "clamp", "clamp_min", "expand", "expand_as", "unsqueeze"})) {
    divisor = makers[InputsOf(*divisor)[0]];
  }
  return divisor != nullptr && InputsOf(*divisor) == std::vector{inputs[0]} &&
         (IsOneOf(*divisor, {"sum"}) || (IsOneOf(*divisor, {"linalg_norm", "linalg_vector_norm"}) &&
                                         HasNumber(*divisor, 1, 1, 1)));
}

Kind KindOfResult(const v1::Node& node, const std::vector<Kind>& kinds,
                  const std::vector<const v1::Node*>& makers) {
  const bool clamps = IsOneOf(node, {"clamp", "clip", "hardtanh"}) && HasNumber(node, 1, 0, 1) &&
                      HasNumber(node, 2, 0, 1);
  if (IsOneOf(node, {"_softmax", "exp", "hardsigmoid", "sigmoid", "softmax"}) || clamps ||
      Normalizes(node, makers)) {
    return Kind::kProbabilities;
  }
  if (IsOneOf(node, {"tanh"})) return Kind::kSigned;
  // The logarithms of probabilities are logits of the same distribution.
  if (IsOneOf(node, {"_log_softmax", "log", "log_softmax", "logit"})) return Kind::kScores;
  std::multiset<Kind> inputs = {Kind::kPlain};
  for (const int input : InputsOf(node)) inputs.insert(kinds[input]);
  // A frozen layer is a layer still, whereas a buffer may only scale or mix probabilities.
  const bool is_layer = (ops::IsOurs(node.op()) && node.op() != ops::kByMode) ||
                        ops::Has(node.op(), ops::kNormalizes) ||
                        ops::AtenName(node.op()).starts_with("conv");
  if (is_layer && inputs.contains(Kind::kFrozen)) return Kind::kScores;
  const bool shifts = IsOneOf(node, {"add", "rsub"}) && inputs.count(Kind::kSigned) == 1;
  const Kind kind = *inputs.rbegin();
  return kind == Kind::kSigned && shifts ? Kind::kProbabilities : kind;
}

}  // namespace

bool HoldsScores(const v1::Program& program, int value) {
  const v1::Graph& graph = program.graph();
  std::vector<Kind> kinds(graph.values_size(), Kind::kPlain);
  const std::vector<int> variable_of = VariableOfValues(program);
  for (int id = 0; id < graph.values_size(); ++id) {
    if (variable_of[id] < 0 || !IsFloat(graph.values(id).type())) continue;
    const v1::Variable& variable = program.variables(variable_of[id]);
    if (variable.contents().empty()) {
      kinds[id] = variable.trainable() ? Kind::kScores : Kind::kFrozen;
    }
  }
  const std::vector<const v1::Node*> makers = MakersOf(graph);
  for (const v1::Node& node : graph.nodes()) {
    const Kind kind = KindOfResult(node, kinds, makers);
    for (const int result : node.results()) {
      if (IsFloat(graph.values(result).type())) kinds[result] = kind;
    }
  }
  return kinds[value] != Kind::kPlain && kinds[value] != Kind::kProbabilities;
}

bool TakesLogits(const v1::LossSpec& loss, const v1::Program& program, int output) {
  if (loss.has_from_logits()) return loss.from_logits();
  const v1::Loss& kind = loss.loss();
  return (kind.has_binary_crossentropy() || kind.has_categorical_crossentropy() ||
          kind.has_sparse_categorical_crossentropy()) &&
         HoldsScores(program, output);
}

bool WasTrainedAsLogits(const v1::Graph& graph, int output) {
  const std::vector<const v1::Node*> makers = MakersOf(graph);
  return std::ranges::any_of(graph.nodes(), [&](const v1::Node& node) {
    if (!ops::IsOurs(node.op()) || !node.op().ends_with("crossentropy") ||
        node.arguments_size() != 3 || !node.arguments(2).flag()) {
      return false;
    }
    int scores = node.arguments(0).value();
    while (scores != output && makers[scores] != nullptr && !InputsOf(*makers[scores]).empty() &&
           IsOneOf(*makers[scores], {"to", "unsqueeze"})) {
      scores = InputsOf(*makers[scores])[0];
    }
    return scores == output;
  });
}

}  // namespace gradmesh
