#include "common/compiler/rewrites/token_demand.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

class DemandAnalysis {
 public:
  DemandAnalysis(const GraphEditor& editor, const Sequences& sequences)
      : editor_(editor), sequences_(sequences), needs_(editor.graph().values_size()) {}

  TokenDemand Run() && {
    for (int i = 0; i < editor_.graph().objectives_size(); ++i) VisitObjective(i);
    for (const v1::Node& node : editor_.source() | std::views::reverse) Visit(node);
    std::erase_if(demand_.sinks, [&](const TokenSink& sink) {
      return !demand_.packed.contains(editor_.ProducerOf(sink.value));
    });
    return std::move(demand_);
  }

 private:
  // A value needs all tokens unless each of its readers has asked for fewer.
  struct Need {
    TokenLevel level = TokenLevel::kNone;
    TokenLayout layout;
    int readers = 0;
  };

  void Ask(int value, TokenLevel level, const TokenLayout& layout, int times = 1) {
    Need& need = needs_[value];
    const bool agrees = need.level == TokenLevel::kNone || need.layout == layout;
    need = {agrees ? std::max(need.level, level) : TokenLevel::kAll, layout, need.readers + times};
  }

  void Ask(const v1::Node& node, int value, TokenLevel level, const TokenLayout& layout) {
    Ask(value, level, layout, static_cast<int>(std::ranges::count(InputsOf(node), value)));
  }

  void AddSink(const TokenSink& sink) {
    Ask(sink.value, TokenLevel::kCounted, sink.layout);
    demand_.sinks.push_back(sink);
  }

  Need NeedOfResults(const v1::Node& node) const {
    Need all;
    for (const int result : node.results()) {
      const Need& need = needs_[result];
      if (need.readers < editor_.ReadersOf(result)) return {TokenLevel::kAll};
      if (need.level == TokenLevel::kNone) continue;
      if (all.level != TokenLevel::kNone && all.layout != need.layout) return {TokenLevel::kAll};
      all = {std::max(all.level, need.level), need.layout};
    }
    return all;
  }

  void VisitObjective(int index) {
    const v1::Objective& objective = editor_.graph().objectives(index);
    if (!editor_.MayReplaceLosses(objective)) return;
    if (const std::optional<TokenLayout> layout = sequences_.Leading(objective.losses())) {
      AddSink({.kind = TokenSink::Kind::kNonzero,
               .value = objective.losses(),
               .layout = *layout,
               .source = *editor_.SampleWeightOf(objective),
               .objective = index});
    }
  }

  void Visit(const v1::Node& node) {
    if (!editor_.IsOrdinary(node) || editor_.IsFromData(node.results(0))) return;
    const Need need = NeedOfResults(node);
    if (ops::Is(node, {"lowered.attention"})) return VisitAttention(node, need);
    if (need.level != TokenLevel::kAll) {
      if (std::optional<TokenInputs> inputs = sequences_.InputsOf(node, need.layout)) {
        for (const auto& [input, layout] : inputs->layouts) {
          if (std::ranges::count(inputs->broadcast, input) > 0) continue;
          Ask(node, input, need.level, layout);
        }
        demand_.packed[&node] = {need.level, need.layout, *std::move(inputs)};
        return;
      }
    }
    if (const std::optional<TokenSink> sink = SinkOf(node)) AddSink(*sink);
  }

  void VisitAttention(const v1::Node& node, const Need& need) {
    const auto input = [&](const char* name) { return ops::ArgumentOf(node, name).value(); };
    const auto layout = sequences_.Along(input("query"), 2);
    const bool packs_queries = need.level != TokenLevel::kAll && layout == need.layout &&
                               !ops::ArgumentOf(node, "query_tokens").has_value();
    if (packs_queries) {
      Ask(input("query"), need.level, need.layout);
      demand_.packed[&node] = {need.level, need.layout, {{{input("query"), need.layout}}}};
    }
    const bool has_mask = ops::ArgumentOf(node, "mask").has_value();
    const auto keys = sequences_.Along(input("key"), 2);
    if (!keys || keys != sequences_.Along(input("value"), 2) ||
        ops::ArgumentOf(node, "key_tokens").has_value() ||
        !(has_mask ? editor_.IsFromData(input("mask")) : packs_queries)) {
      return;
    }
    for (const char* name : {"key", "value"}) Ask(input(name), TokenLevel::kVisible, *keys);
    demand_.attentions.push_back(&node);
  }

  std::optional<TokenSink> SinkOf(const v1::Node& node) const {
    using Kind = TokenSink::Kind;
    if (node.arguments_size() < 2) return std::nullopt;
    if (node.op() == "aten.select.int") return SelectionOf(node);
    if (node.op() == "aten.index.Tensor") return IndexingOf(node);
    if (node.op() == "aten.masked_fill.Scalar") return MaskingOf(node, Kind::kZero, 0, 1);
    if (node.op() == "aten.where.self" || node.op() == "aten.where.ScalarOther") {
      return MaskingOf(node, Kind::kNonzero, 1, 0);
    }
    if (node.op() != "aten.mul.Tensor") return std::nullopt;
    const std::optional<TokenSink> first = MaskingOf(node, Kind::kNonzero, 0, 1);
    return first ? first : MaskingOf(node, Kind::kNonzero, 1, 0);
  }

  std::optional<TokenSink> SelectionOf(const v1::Node& node) const {
    const int value = node.arguments(0).value();
    const auto dimension = DimensionArgument(node.arguments(1), editor_.value(value).shape_size());
    const auto layout = dimension ? sequences_.Along(value, *dimension) : std::nullopt;
    if (!layout || node.arguments_size() < 3 || !node.arguments(2).has_integer()) {
      return std::nullopt;
    }
    return TokenSink{TokenSink::Kind::kSelect, value, *layout, -1, &node};
  }

  std::optional<TokenSink> IndexingOf(const v1::Node& node) const {
    const int value = node.arguments(0).value();
    const auto layout = sequences_.Along(value, 1);
    const auto& indices = node.arguments(1).list().items();
    const auto holds_numbers = [&](const v1::Argument& index) {
      return index.has_value() && editor_.IsFromData(index.value()) &&
             editor_.value(index.value()).type() == v1::INT64;
    };
    if (!layout || layout->rows.dimension != 0 || indices.size() != 2 ||
        !std::ranges::all_of(indices, holds_numbers)) {
      return std::nullopt;
    }
    return TokenSink{TokenSink::Kind::kIndex, value, *layout, -1, &node};
  }

  // Takes the positions of two arguments. Masked pooling is the usual case.
  std::optional<TokenSink> MaskingOf(const v1::Node& node, TokenSink::Kind kind, int masked,
                                     int mask) const {
    if (!node.arguments(masked).has_value() || !node.arguments(mask).has_value()) {
      return std::nullopt;
    }
    const int value = node.arguments(masked).value();
    const int source = node.arguments(mask).value();
    const auto layout = sequences_.Leading(value);
    if (!layout || !editor_.IsFromData(source) || sequences_.Leading(source) != layout ||
        editor_.value(source).shape_size() != editor_.value(value).shape_size()) {
      return std::nullopt;
    }
    return TokenSink{kind, value, *layout, source, &node};
  }

  const GraphEditor& editor_;
  const Sequences& sequences_;
  std::vector<Need> needs_;
  TokenDemand demand_;
};

}  // namespace

TokenDemand FindTokenDemand(const GraphEditor& editor, const Sequences& sequences) {
  return DemandAnalysis(editor, sequences).Run();
}

}  // namespace gradmesh
