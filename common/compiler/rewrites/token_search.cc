#include "common/compiler/rewrites/token_search.h"

#include <algorithm>
#include <string>
#include <tuple>
#include <vector>

#include <iterator>
#include "absl/strings/str_cat.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

// Returns the nodes that the masks of the sinks and of the attentions are computed by.
std::set<const v1::Node*> FindMaskNodes(const GraphEditor& editor, const TokenDemand& demand) {
  std::vector<int> open;
  for (const TokenSink& sink : demand.sinks) {
    if (sink.source >= 0) open.push_back(sink.source);
    if (sink.kind != TokenSink::Kind::kIndex) continue;
    for (const v1::Argument& index : sink.reader->arguments(1).list().items()) {
      open.push_back(index.value());
    }
  }
  for (const v1::Node* attention : demand.attentions) {
    const v1::Argument& mask = ops::ArgumentOf(*attention, "mask");
    if (mask.has_value()) open.push_back(mask.value());
  }
  std::set<const v1::Node*> found;
  while (!open.empty()) {
    const v1::Node* node = editor.ProducerOf(open.back());
    open.pop_back();
    if (node == nullptr || !found.insert(node).second) continue;
    std::ranges::copy(InputsOf(*node), std::back_inserter(open));
  }
  return found;
}

// Adds a node that gives a tensor of booleans, all of which are `flag`.
int AddFlags(GraphEditor& editor, const std::vector<Arg>& sizes, const Shape& shape, bool flag) {
  Arg device = std::nullopt;
  device.proto.mutable_device();
  return editor.Add("aten.full.default", {sizes, flag, v1::BOOL, std::nullopt, device}, shape,
                    v1::BOOL);
}

// Returns booleans that broadcast to [B, T], and are true for the tokens that a sink needs.
int AddNeededTokens(GraphEditor& editor, const Sequences& sequences, const TokenSearch& search,
                    const TokenSink& sink) {
  const Shape tokens = {Dim::Rows(), sequences.length()};
  if (sink.kind == TokenSink::Kind::kSelect) {
    const int none = AddFlags(editor, {search.length}, {sequences.length()}, false);
    const int chosen = AddFlags(editor, {}, {}, true);
    return editor.Add("aten.select_scatter.default",
                      {Reading(none), Reading(chosen), 0, sink.reader->arguments(2).integer()},
                      {sequences.length()}, v1::BOOL);
  }
  if (sink.kind == TokenSink::Kind::kIndex) {
    const int none = AddFlags(editor, {search.rows, search.length}, tokens, false);
    const int chosen = AddFlags(editor, {}, {}, true);
    Arg indices = std::nullopt;
    indices.proto = sink.reader->arguments(1);
    return editor.Add("aten.index_put.default", {Reading(none), indices, Reading(chosen)}, tokens,
                      v1::BOOL);
  }
  const TokenFactors factors = sequences.FactorsOf(sink.source, sink.layout);
  const Shape shape = editor.shape(sink.source);
  const int elements =
      editor.Add(sink.kind == TokenSink::Kind::kZero ? "aten.eq.Scalar" : "aten.ne.Scalar",
                 {Reading(sink.source), 0}, shape, v1::BOOL);
  const int factored = editor.Add("aten.reshape.default",
                                  {Reading(elements), search.Sizes(factors)}, shape, v1::BOOL);
  const int needed =
      editor.Add("aten.any.dims", {Reading(factored), std::vector{0, 2, 4}}, tokens, v1::BOOL);
  if (!factors.positions_first) return needed;
  return editor.Add("aten.t.default", {Reading(needed)}, tokens, v1::BOOL);
}

}  // namespace

TokenSearch TokenSearch::Add(GraphEditor& editor, const Sequences& sequences,
                             const TokenDemand& demand) {
  TokenSearch search = {.moved = FindMaskNodes(editor, demand)};
  const v1::Node& first = editor.source()[0];
  for (const v1::Node& node : editor.source()) {
    if (search.moved.contains(&node)) editor.Keep(node).set_block(first.block());
  }
  editor.PlaceBeside(first);
  const std::optional<int> feature = editor.FeatureOfLength(sequences.length());
  const auto size = [&](int value, int dimension) {
    return Reading(editor.AddNumber("aten.sym_size.int", {Reading(value), dimension}));
  };
  search.rows = size(editor.features()[0], 0);
  search.length = feature ? size(*feature, 1) : sequences.length().size;

  std::vector<Arg> needed;
  needed.reserve(demand.sinks.size());
  for (const TokenSink& sink : demand.sinks) {
    needed.push_back(Reading(AddNeededTokens(editor, sequences, search, sink)));
  }
  // The layers of a model mostly share their masks.
  std::set<std::tuple<bool, int, bool>> attentions;
  for (const v1::Node* node : demand.attentions) {
    const v1::Argument& mask = ops::ArgumentOf(*node, "mask");
    attentions.emplace(demand.packed.contains(node), mask.has_value() ? mask.value() : -1,
                       ops::ArgumentOf(*node, "causal").flag());
  }
  std::vector<Arg> masks;
  std::vector<int> causal;
  std::vector<Arg> other_masks;
  for (const auto& [packs_queries, mask, is_causal] : attentions) {
    (packs_queries ? masks : other_masks)
        .push_back(Reading(mask >= 0 ? mask : AddFlags(editor, {}, {}, true)));
    if (packs_queries) causal.push_back(is_causal ? 1 : 0);
  }
  const auto add_list = [&] {
    // The new value's own number makes its size differ from all others.
    const Dim all = Dim::Rows().Times(sequences.length());
    const Dim count(all.size,
                    absl::StrCat("U", editor.graph().values_size(), "(", all.symbol, ")"));
    const int list = editor.AddValue({count}, v1::INT64);
    editor.graph().mutable_values(list)->set_row_dimension(0);
    return list;
  };
  search.counted = add_list();
  search.visible = add_list();
  search.counted_in_visible = add_list();
  v1::Node& node = editor.AddNode("lowered.find_tokens",
                                  {search.rows, search.length, needed, masks, causal, other_masks},
                                  search.counted);
  node.add_results(search.visible);
  node.add_results(search.counted_in_visible);
  return search;
}

Arg TokenSearch::Sizes(const TokenFactors& factors, const Arg& rows, const Arg& length) {
  return std::vector<Arg>{factors.before, factors.positions_first ? length : rows, factors.between,
                          factors.positions_first ? rows : length, factors.after};
}

}  // namespace gradmesh
