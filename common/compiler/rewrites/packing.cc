// Packs sequences: the nodes that need only some tokens of a batch get those as one long row, with
// no padding. token_demand.h finds these nodes, and token_search.h adds what finds the tokens when
// a batch runs. A packed tensor keeps its rank, so [B, T, width] becomes [1, tokens, width], and
// most nodes stay as they are. Attention and dropout are told where each token came from, and so
// keep their masks.
#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include <ranges>
#include <utility>
#include "common/compiler/ops/registry.h"
#include "common/compiler/rewrites/rewrites.h"
#include "common/compiler/rewrites/token_demand.h"
#include "common/compiler/rewrites/token_layout.h"
#include "common/compiler/rewrites/token_search.h"

namespace gradmesh {
namespace {

// Each length costs a pass over the graph, and models have only a few.
constexpr size_t kMostLengths = 4;

class Packer {
 public:
  Packer(GraphEditor& editor, const Sequences& sequences, const TokenDemand& demand)
      : editor_(editor),
        sequences_(sequences),
        demand_(demand),
        search_(TokenSearch::Add(editor, sequences, demand)),
        with_packed_keys_(demand.attentions.begin(), demand.attentions.end()) {}

  void Run() {
    for (const v1::Node& node : editor_.source()) {
      if (search_.moved.contains(&node)) continue;
      editor_.PlaceBeside(node);
      Rewrite(node);
    }
    for (const TokenSink& sink : demand_.sinks) {
      if (sink.reader != nullptr) continue;
      editor_.ReplaceLosses(*editor_.graph().mutable_objectives(sink.objective),
                            Pack(sink.value, TokenLevel::kCounted, sink.layout),
                            Pack(sink.source, TokenLevel::kCounted, sink.layout));
    }
  }

 private:
  struct Form {
    int value;
    TokenLevel level;
    TokenLayout layout;
  };

  void Rewrite(const v1::Node& source) {
    const auto found = demand_.packed.find(&source);
    const TokenDemand::Packed* packed = found == demand_.packed.end() ? nullptr : &found->second;
    v1::Node node = source;
    if (ops::Is(node, {"lowered.attention"})) {
      RewriteAttention(source, packed, node);
    } else if (packed != nullptr) {
      ReplaceInputs(node, [&](int input) { return PackInput(source, *packed, input); });
    } else {
      for (const int input : InputsOf(node)) Unpack(input);
    }
    if (packed != nullptr) {
      for (int& result : *node.mutable_results()) {
        const int form = AddPackedValue(result, packed->level, packed->layout);
        computed_[std::exchange(result, form)] = {form, packed->level, packed->layout};
      }
      AdaptArguments(source.results(0), *packed, node);
    }
    editor_.Keep(node);
  }

  void RewriteAttention(const v1::Node& source, const TokenDemand::Packed* packed, v1::Node& node) {
    const auto pack = [&](const char* name, TokenLevel level) {
      v1::Argument& argument = ops::MutableArgument(node, name);
      argument.set_value(Pack(argument.value(), level, {{0}, {2}}));
    };
    const auto describe = [&](const char* tokens, const char* length, TokenLevel level) {
      ops::MutableArgument(node, tokens).set_value(TokensOf(level));
      ops::MutableArgument(node, length) = search_.length.proto;
    };
    if (packed != nullptr) {
      pack("query", packed->level);
      describe("query_tokens", "query_length", packed->level);
    }
    if (with_packed_keys_.contains(&source)) {
      pack("key", TokenLevel::kVisible);
      pack("value", TokenLevel::kVisible);
      describe("key_tokens", "key_length", TokenLevel::kVisible);
    }
  }

  // Most operators take a packed tensor as they take a padded one. The others name sizes.
  void AdaptArguments(int result, const TokenDemand::Packed& packed, v1::Node& node) const {
    const bool is_expansion = ops::Is(node, {"aten.expand"});
    if (is_expansion || IsReshape(node)) {
      if (!is_expansion) node.set_op("aten.reshape.default");
      node.mutable_arguments()->DeleteSubrange(1, node.arguments_size() - 1);
      *node.add_arguments() = Arg(PackedSizes(result, packed.layout)).proto;
    } else if (ops::Is(node, {"gradmesh.dropout"})) {
      node.set_op("lowered.packed_dropout");
      node.add_arguments()->set_value(TokensOf(packed.level));
      *node.add_arguments() = search_.length.proto;
      node.add_arguments()->set_flag(sequences_.FactorsOf(result, packed.layout).positions_first);
    }
  }

  int PackInput(const v1::Node& node, const TokenDemand::Packed& packed, int input) {
    const auto layout = packed.inputs.layouts.find(input);
    if (layout == packed.inputs.layouts.end()) return input;
    const bool is_broadcast = std::ranges::count(packed.inputs.broadcast, input) > 0;
    const int rank = editor_.value(node.results(0)).shape_size();
    return Pack(is_broadcast ? Expand(input, rank, layout->second) : input, packed.level,
                layout->second);
  }

  // Gives a value, such as a table of rotary angles, the rows or the positions that it lacks.
  int Expand(int value, int rank, const TokenLayout& layout) {
    const auto [entry, is_new] =
        expanded_.try_emplace({value, rank, layout.rows.dimension, layout.positions.dimension});
    if (!is_new) return entry->second;
    Shape shape = editor_.shape(value);
    shape.insert(shape.begin(), rank - shape.size(), 1);
    shape[layout.rows.dimension] = Dim::Rows();
    shape[layout.positions.dimension] = sequences_.length();
    std::vector<Arg> sizes;
    for (const Dim& dim : shape) sizes.emplace_back(dim.size);
    sizes[layout.rows.dimension] = search_.rows;
    sizes[layout.positions.dimension] = search_.length;
    return entry->second = editor_.Add("aten.expand.default", {Reading(value), sizes}, shape,
                                       editor_.value(value).type());
  }

  // Returns a value with only the tokens of a level.
  int Pack(int value, TokenLevel level, const TokenLayout& layout) {
    const auto computed = computed_.find(value);
    if (computed != computed_.end() && computed->second.level == level) {
      return computed->second.value;
    }
    for (const Form& form : gathered_[value]) {
      if (form.level == level && form.layout == layout) return form.value;
    }
    const TokenFactors factors = sequences_.FactorsOf(value, layout);
    std::vector<Arg> arguments = {Reading(value), Reading(TokensOf(level)), search_.Sizes(factors),
                                  factors.positions_first, PackedSizes(value, layout)};
    if (computed != computed_.end()) {
      const int visible = editor_.AddNumber("aten.sym_size.int", {Reading(search_.visible), 0});
      arguments[0] = Reading(computed->second.value);
      arguments[1] = Reading(search_.counted_in_visible);
      arguments[2] = TokenSearch::Sizes(factors, 1, Reading(visible));
    }
    const int packed = AddPackedValue(value, level, layout);
    editor_.AddNode("lowered.pack", arguments, packed);
    gathered_[value].push_back({packed, level, layout});
    return packed;
  }

  // Makes a packed value available in its own shape, with zeros for the other tokens.
  void Unpack(int value) {
    const auto computed = computed_.find(value);
    if (computed == computed_.end() || !unpacked_.insert(value).second) return;
    const auto& [packed, level, layout] = computed->second;
    const std::vector<int64_t> fixed = PackedSizes(value, layout);
    std::vector<Arg> sizes(fixed.begin(), fixed.end());
    // A sink has B as a dimension of its own, or merged with T.
    if (layout.rows.dimension != layout.positions.dimension) {
      sizes[layout.rows.dimension] = search_.rows;
    }
    const TokenFactors factors = sequences_.FactorsOf(value, layout);
    editor_.AddNode("lowered.unpack",
                    {Reading(packed), Reading(TokensOf(level)), search_.Sizes(factors),
                     factors.positions_first, sizes},
                    value);
  }

  int TokensOf(TokenLevel level) const {
    return level == TokenLevel::kCounted ? search_.counted : search_.visible;
  }

  // The dimension of the tokens has the size -1.
  std::vector<int64_t> PackedSizes(int value, const TokenLayout& layout) const {
    std::vector<int64_t> sizes(editor_.value(value).shape_size());
    for (int d = 0; d < std::ssize(sizes); ++d) sizes[d] = sequences_.FixedSize(value, layout, d);
    sizes[layout.positions.dimension] = -1;
    return sizes;
  }

  int AddPackedValue(int value, TokenLevel level, const TokenLayout& layout) {
    const std::vector<int64_t> sizes = PackedSizes(value, layout);
    Shape shape(sizes.begin(), sizes.end());
    const int dimension = layout.positions.dimension;
    const int64_t each = sequences_.FixedSize(value, layout, dimension);
    const Dim tokens = editor_.shape(TokensOf(level))[0];
    shape[dimension] = each == 1 ? tokens : tokens.Times(each);
    const int packed = editor_.AddValue(shape, editor_.value(value).type());
    editor_.graph().mutable_values(packed)->set_row_dimension(dimension);
    return packed;
  }

  GraphEditor& editor_;
  const Sequences& sequences_;
  const TokenDemand& demand_;
  const TokenSearch search_;
  const std::set<const v1::Node*> with_packed_keys_;
  // The maps are keyed by the padded values.
  std::map<int, Form> computed_;
  std::map<int, std::vector<Form>> gathered_;
  std::map<std::tuple<int, int, int, int>, int> expanded_;
  std::set<int> unpacked_;
};

// Returns the lengths that a graph's sequences may have. Those nearest to the losses come first.
std::vector<Dim> FindLengths(const GraphEditor& editor) {
  std::vector<Dim> lengths;
  const auto add = [&](int value, int dimension) {
    const Shape shape = editor.shape(value);
    if (std::ssize(shape) <= dimension) return;
    const Dim& length = shape[dimension];
    if (length.size > 1 && (!length.varies() || editor.FeatureOfLength(length)) &&
        lengths.size() < kMostLengths && std::ranges::count(lengths, length) == 0) {
      lengths.push_back(length);
    }
  };
  for (const v1::Node& node : editor.source() | std::views::reverse) {
    if (!ops::Is(node, {"lowered.attention"})) continue;
    for (const char* name : {"query", "key"}) add(ops::ArgumentOf(node, name).value(), 2);
  }
  for (const int feature : editor.features()) {
    if (editor.value(feature).type() == v1::INT64) add(feature, 1);
  }
  return lengths;
}

// Gathering tokens pays only if it saves matrix products.
bool SavesProducts(const TokenDemand& demand) {
  return std::ranges::any_of(demand.packed, [](const auto& entry) {
    return ops::DefinitionOf(*entry.first).sharding() == v1::ShardingRule::PROJECTION;
  });
}

}  // namespace

void PackSequences(v1::Program& program, RewriteTarget target) {
  std::vector<Dim> lengths;
  for (size_t i = 0; i == 0 || i < lengths.size(); ++i) {
    GraphEditor editor(program, target);
    if (i == 0 && !editor.features().empty()) lengths = FindLengths(editor);
    if (!lengths.empty()) {
      const Sequences sequences(editor.graph(), lengths[i]);
      if (const TokenDemand demand = FindTokenDemand(editor, sequences); SavesProducts(demand)) {
        Packer(editor, sequences, demand).Run();
        continue;
      }
    }
    for (const v1::Node& node : editor.source()) editor.Keep(node);
  }
}

}  // namespace gradmesh
