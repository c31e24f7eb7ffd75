#include "common/compiler/frontend/logits.h"

#include <algorithm>
#include <set>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

// Says what is known of a value's range. Unless its operator decides, a result has the kind of its
// inputs that comes last in this list.
enum class Kind {
  // The value comes from data and constants, and no weights have touched it.
  kPlain,
  // The value comes from frozen weights or a buffer.
  kFrozen,
  kProbabilities,
  // The value lies between -1 and 1.
  kSigned,
  kScores,
};

bool HasNumber(const v1::Node& node, std::string_view name, double least, double most) {
  const v1::Argument& given = ops::ArgumentOf(node, name);
  const double number = given.real() + static_cast<double>(given.integer());
  return (given.has_real() || given.has_integer()) && number >= least && number <= most;
}

// Returns whether a node divides x by its sum or its L1 norm, with or without a guard against 0.
bool Normalizes(const v1::Node& node, const std::vector<const v1::Node*>& producers) {
  const std::vector<int> inputs = InputsOf(node);
  if (!ops::Is(node, {"aten.div"}) || inputs.size() != 2) return false;
  const v1::Node* divisor = producers[inputs[1]];
  // A guard is a few nodes long. Without this limit, a long running sum would take quadratic time.
  int steps_left = 16;
  while (steps_left-- > 0 && divisor != nullptr && !InputsOf(*divisor).empty() &&
         ops::Is(*divisor, {"aten.add", "aten.clamp", "aten.clamp_min", "aten.expand",
                            "aten.expand_as", "aten.unsqueeze"})) {
    divisor = producers[InputsOf(*divisor)[0]];
  }
  return divisor != nullptr && InputsOf(*divisor) == std::vector{inputs[0]} &&
         (ops::Is(*divisor, {"aten.sum"}) ||
          (ops::Is(*divisor, {"aten.linalg_norm", "aten.linalg_vector_norm"}) &&
           HasNumber(*divisor, "ord", 1, 1)));
}

Kind KindOfResult(const v1::Node& node, const std::vector<Kind>& kinds,
                  const std::vector<const v1::Node*>& producers) {
  const auto clamps_by = [&](std::string_view least, std::string_view most) {
    return HasNumber(node, least, 0, 1) && HasNumber(node, most, 0, 1);
  };
  const bool clamps = (ops::Is(node, {"aten.clamp", "aten.clip"}) && clamps_by("min", "max")) ||
                      (ops::Is(node, {"aten.hardtanh"}) && clamps_by("min_val", "max_val"));
  if (ops::Has(node, v1::Trait::GIVES_PROBABILITIES) || clamps || Normalizes(node, producers)) {
    return Kind::kProbabilities;
  }
  if (ops::Has(node, v1::Trait::GIVES_MINUS_ONE_TO_ONE)) return Kind::kSigned;
  // The logarithms of probabilities are logits of the same distribution.
  if (ops::Has(node, v1::Trait::GIVES_LOGITS)) return Kind::kScores;
  std::multiset<Kind> inputs = {Kind::kPlain};
  for (const int input : InputsOf(node)) inputs.insert(kinds[input]);
  // A frozen layer still gives scores, whereas a buffer may only scale or mix probabilities.
  const v1::Operator& definition = ops::DefinitionOf(node);
  const bool is_layer = (!ops::IsAten(node.op()) && !ops::Has(node, v1::Trait::COPIES)) ||
                        definition.precision() == v1::PrecisionRule::NORMALIZATION ||
                        definition.rows() == v1::RowRule::CONVOLUTION;
  if (is_layer && inputs.contains(Kind::kFrozen)) return Kind::kScores;
  const bool shifts = ops::Is(node, {"aten.add", "aten.rsub"}) && inputs.count(Kind::kSigned) == 1;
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
  const std::vector<const v1::Node*> producers = ProducersOf(graph);
  for (const v1::Node& node : graph.nodes()) {
    const Kind kind = KindOfResult(node, kinds, producers);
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
  const std::vector<const v1::Node*> producers = ProducersOf(graph);
  return std::ranges::any_of(graph.nodes(), [&](const v1::Node& node) {
    if (!ops::Has(node, v1::Trait::CROSS_ENTROPY) || !ops::ArgumentOf(node, "from_logits").flag()) {
      return false;
    }
    int scores = ops::ArgumentOf(node, "x").value();
    while (scores != output && producers[scores] != nullptr &&
           !InputsOf(*producers[scores]).empty() &&
           ops::Is(*producers[scores], {"aten.to", "aten.unsqueeze"})) {
      scores = InputsOf(*producers[scores])[0];
    }
    return scores == output;
  });
}

}  // namespace gradmesh
