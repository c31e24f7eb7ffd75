#include "common/compiler/frontend/own_loss_mask.h"

#include <map>

#include "absl/strings/match.h"
#include "common/base/status.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

PositionMask EitherMask(const PositionMask& a, const PositionMask& b, GraphBuilder& graph) {
  if (!a || !b) return std::nullopt;
  return graph.Op("aten.logical_or.default", {a, ReshapedLike(*b, *a, graph)}, a->shape, v1::BOOL);
}

// Carries a mask along with each value that has one term for each loss. A position counts if it
// does in any of the values in which the terms end, such as a sum of the positives and another of
// the negatives.
class LossTermTracer {
 public:
  LossTermTracer(int losses, const std::vector<bool>& is_learned, GraphBuilder& graph)
      : is_learned_(is_learned), graph_(graph), terms_{{losses, std::nullopt}} {}

  absl::Status Visit(const v1::Node& node) {
    std::vector<int> terms = InputsOf(node);
    if (ops::Has(node, v1::Trait::SELECTS_BY_MODE)) {
      terms = {ops::ArgumentOf(node, "evaluation").value()};
    }
    std::erase_if(terms, [&](int value) { return !terms_.contains(value); });
    if (terms.empty() || ReadsOnlyShape(node)) return absl::OkStatus();
    const GraphValue result = graph_.At(node.results(0));
    const PositionMask first = terms_.at(terms[0]);
    if (KeepsElements(node) || ops::Has(node, v1::Trait::SELECTS_BY_MODE)) {
      terms_[result.id] = first;
    } else if (ops::DefinitionOf(node).sharding() == v1::ShardingRule::ELEMENTWISE &&
               result.shape == graph_.At(terms[0]).shape) {
      terms_[result.id] = OfElementwise(node, result);
    } else if (ops::Is(node, {"aten.sum", "aten.mean", "aten.topk"})) {
      ends_.push_back(first);
      are_fully_reduced_ &= result.shape.empty();
    } else if (const std::vector<int> inputs = InputsOf(node);
               ops::Is(node, {"aten.index"}) && inputs.size() == 2 &&
               graph_.At(inputs[1]).type == v1::BOOL &&
               graph_.At(inputs[1]).shape == graph_.At(terms[0]).shape) {
      ends_.push_back(BothMasks(first, Where(inputs[1], true, graph_.At(terms[0])), graph_));
    } else {
      return BadInput("the module passes its losses through ", node.op(), " in ", PlaceOf(node),
                      ", so the metrics cannot tell which of them count");
    }
    return absl::OkStatus();
  }

  CountedLosses Finish(int output) {
    const bool are_output = terms_.contains(output);
    if (are_output) ends_.push_back(terms_.at(output));
    PositionMask mask = ends_.empty() ? std::nullopt : ends_[0];
    for (size_t i = 1; i < ends_.size(); ++i) mask = EitherMask(mask, ends_[i], graph_);
    return {mask, are_output, are_fully_reduced_ && !are_output};
  }

 private:
  static bool ReadsOnlyShape(const v1::Node& node) {
    return ops::Is(node, {"aten.sym_size"}) || absl::StrContains(node.op(), "_like.");
  }

  PositionMask OfElementwise(const v1::Node& node, const GraphValue& result) {
    const std::vector<int> inputs = InputsOf(node);
    if (ops::Is(node, {"aten.mul"})) {
      PositionMask all;
      for (const int input : inputs) {
        const bool is_term = terms_.contains(input);
        all = BothMasks(all, is_term ? terms_.at(input) : Where(input, true, result), graph_);
      }
      return all;
    }
    std::vector<PositionMask> sources;
    for (int position = 0; position < node.arguments_size(); ++position) {
      const v1::Argument& argument = node.arguments(position);
      if (!argument.has_value() || !terms_.contains(argument.value())) continue;
      PositionMask chosen;
      if (ops::Is(node, {"aten.where"})) chosen = Where(inputs[0], position == 1, result);
      if (ops::Is(node, {"aten.masked_fill"})) chosen = Where(inputs[1], position != 0, result);
      sources.push_back(BothMasks(terms_.at(argument.value()), chosen, graph_));
    }
    PositionMask any = sources.empty() ? std::nullopt : sources[0];
    for (size_t i = 1; i < sources.size(); ++i) any = EitherMask(any, sources[i], graph_);
    return any;
  }

  // Returns the positions of `like` at which a value from the data is, or is not, nonzero.
  PositionMask Where(int value, bool nonzero, const GraphValue& like) {
    GraphValue given = graph_.At(value);
    if (is_learned_[value] || given.shape.empty()) return std::nullopt;
    given =
        graph_.Op(nonzero ? "aten.ne.Scalar" : "aten.eq.Scalar", {given, 0}, given.shape, v1::BOOL);
    return BroadcastMask(given, like, graph_);
  }

  const std::vector<bool>& is_learned_;
  GraphBuilder& graph_;
  std::map<int, PositionMask> terms_;
  std::vector<PositionMask> ends_;
  bool are_fully_reduced_ = true;
};

}  // namespace

absl::StatusOr<CountedLosses> FindCountedLosses(int losses, int output,
                                                const std::vector<const v1::Node*>& nodes,
                                                const std::vector<bool>& is_learned,
                                                GraphBuilder& graph) {
  if (graph.At(losses).shape.empty()) return CountedLosses();
  LossTermTracer tracer(losses, is_learned, graph);
  for (const v1::Node* node : nodes) GM_RETURN_IF_ERROR(tracer.Visit(*node));
  return tracer.Finish(output);
}

PositionMask BothMasks(const PositionMask& a, const PositionMask& b, GraphBuilder& graph) {
  if (!a || !b) return a ? a : b;
  return graph.Op("aten.logical_and.default", {a, ReshapedLike(*b, *a, graph)}, a->shape, v1::BOOL);
}

GraphValue BroadcastMask(const GraphValue& mask, const GraphValue& like, GraphBuilder& graph) {
  if (mask.shape == like.shape) return mask;
  const GraphValue ones = graph.Op("aten.ones_like.default", {like}, like.shape, like.type);
  return graph.Op("aten.logical_and.default", {ones, mask}, like.shape, v1::BOOL);
}

bool KeepsElements(const v1::Node& node) {
  return ops::DefinitionOf(node).sharding() == v1::ShardingRule::RESHAPE ||
         ops::Has(node, v1::Trait::COPIES);
}

GraphValue ReshapedLike(const GraphValue& x, const GraphValue& like, GraphBuilder& graph) {
  if (x.shape == like.shape) return x;
  std::vector<Arg> sizes;
  for (int axis = 0; axis < like.rank(); ++axis) {
    const Dim& dim = like.shape[axis];
    sizes.push_back(dim.varies() ? Arg(graph.Size(like, axis)) : Arg(dim.size));
  }
  return graph.Op("aten.reshape.default", {x, sizes}, like.shape, x.type);
}

}  // namespace gradmesh
