#include "common/compiler/passes/rearrange.h"

#include <algorithm>
#include <set>
#include <span>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/shape.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

// Returns a key that is equal for two runs of dimensions only if they have equally many elements.
std::pair<int64_t, std::multiset<std::string>> Volume(std::span<const Dim> dims) {
  std::pair<int64_t, std::multiset<std::string>> volume = {1, {}};
  for (const Dim& dim : dims) {
    if (dim.varies()) {
      volume.second.insert(dim.symbol);
    } else {
      volume.first *= dim.size;
    }
  }
  return volume;
}

// A shard is a contiguous run of its dimension and all later ones. A reshape keeps it contiguous if
// the result has a dimension that starts at the same element. Returns that dimension.
std::optional<int> SplitAfterReshape(std::span<const Dim> from, std::span<const Dim> to, int split,
                                     int parts) {
  if (from[split].size % parts != 0) return std::nullopt;
  for (int d = 1; d < std::ssize(to); ++d) {
    if (to[d].varies() || to[d].size % parts != 0) continue;
    if (Volume(from.first(split)) == Volume(to.first(d)) ||
        Volume(from.subspan(split)) == Volume(to.subspan(d))) {
      return d;
    }
  }
  return std::nullopt;
}

// Rewrites `sizes`, which lists the result's dimensions from `first` on, for one shard and any
// number of rows. Returns false if a size cannot be expressed.
bool SetSizes(const Shape& result, int first, int split, int parts, v1::Argument& sizes) {
  auto& items = *sizes.mutable_list()->mutable_items();
  for (int i = 0; i < items.size(); ++i) {
    const int d = first + i;
    if (d >= std::ssize(result)) return false;
    if (d == 0) {
      items[i].set_integer(-1);
    } else if (!result[d].varies()) {
      items[i].set_integer(result[d].size / (d == split ? parts : 1));
    } else if (!items[i].has_value()) {
      return false;
    }
  }
  return true;
}

int AxisOf(const v1::Argument& argument, const Shape& shape) {
  return static_cast<int>(argument.integer() + (argument.integer() < 0 ? std::ssize(shape) : 0));
}

std::optional<int> ReshapeShards(v1::Node& node, const Shape& from, const Shape& to, int split,
                                 int parts) {
  // Merging leading dimensions names no sizes, so the shards may be uneven, as those of a
  // vocabulary are.
  const int merged = static_cast<int>(std::ssize(from) - std::ssize(to));
  if (merged > 0 && split > merged &&
      std::equal(to.begin() + 1, to.end(), from.begin() + merged + 1)) {
    node.set_op("aten.flatten.using_ints");
    node.mutable_arguments()->DeleteSubrange(1, node.arguments_size() - 1);
    node.add_arguments()->set_integer(0);
    node.add_arguments()->set_integer(merged);
    return split - merged;
  }
  const std::optional<int> moved = SplitAfterReshape(from, to, split, parts);
  // Neither unsqueeze nor flatten names a size. A squeeze could drop a shard that has size 1.
  if (!moved || ops::Is(node, {"aten.unsqueeze", "aten.flatten"})) return moved;
  v1::Argument& sizes = *node.mutable_arguments()->rbegin();
  if (ops::Is(node, {"aten.squeeze"}) || !sizes.has_list()) return std::nullopt;
  const int first =
      ops::Is(node, {"aten.unflatten"}) ? AxisOf(ops::ArgumentOf(node, "dim"), from) : 0;
  return SetSizes(to, first, *moved, parts, sizes) ? moved : std::nullopt;
}

}  // namespace

std::optional<int> RearrangeShards(const v1::Graph& graph, v1::Node& node, int split, int parts) {
  const Shape from = ShapeOf(graph.values(InputsOf(node)[0]));
  const Shape to = ShapeOf(graph.values(node.results(0)));
  const auto axis_of = [&](const v1::Argument& argument) { return AxisOf(argument, from); };
  switch (ops::DefinitionOf(node).sharding()) {
    case v1::ShardingRule::RESHAPE:
      return ReshapeShards(node, from, to, split, parts);
    case v1::ShardingRule::TRANSPOSE: {
      const int first = axis_of(ops::ArgumentOf(node, "dim0"));
      const int second = axis_of(ops::ArgumentOf(node, "dim1"));
      if (split == first) return second;
      return split == second ? first : split;
    }
    case v1::ShardingRule::PERMUTE: {
      const auto& order = ops::ArgumentOf(node, "dims").list().items();
      const auto found = std::ranges::find(order, split, axis_of);
      return found == order.end() ? std::nullopt : std::optional<int>(found - order.begin());
    }
    case v1::ShardingRule::EXPAND: {
      if (ops::ArgumentOf(node, "size").list().items_size() != std::ssize(from)) break;
      v1::Argument::List& sizes = *ops::MutableArgument(node, "size").mutable_list();
      for (const int kept : {0, split}) sizes.mutable_items(kept)->set_integer(-1);
      return split;
    }
    case v1::ShardingRule::ALONG_DIM: {
      // A `dim` that is left out reads as 0, which is also ATen's default.
      const int axis = axis_of(ops::ArgumentOf(node, "dim"));
      if (axis == 0 || axis == split) break;
      return split - (to.size() < from.size() && axis < split ? 1 : 0);
    }
    default:
      break;
  }
  return std::nullopt;
}

}  // namespace gradmesh
