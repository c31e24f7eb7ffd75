#include "common/compiler/passes/rearrange.h"

#include <algorithm>
#include <set>
#include <span>

#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/shape.h"
#include "common/compiler/ops/registry.h"

namespace gradmesh {
namespace {

// Equal for dimensions that surely have equally many elements.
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

// A part is one stretch of all that lies within its dimension, so it stays whole in a dimension
// that starts at the same place.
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

// `sizes` are those of the result's dimensions from `first` on.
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

}  // namespace

std::optional<int> RearrangeParts(const v1::Graph& graph, v1::Node& node, int split, int parts) {
  const Shape from = ShapeOf(graph.values(InputsOf(node)[0]));
  const Shape to = ShapeOf(graph.values(node.results(0)));
  const int rank = static_cast<int>(from.size());
  const std::string_view name = ops::AtenName(node.op());
  const auto axis_of = [&](const v1::Argument& argument) {
    return static_cast<int>(argument.integer() + (argument.integer() < 0 ? rank : 0));
  };
  // Where there is none, the default is that of the rows.
  const auto axis_at = [&](int i) {
    return i < node.arguments_size() ? axis_of(node.arguments(i)) : 0;
  };

  if (ops::Has(node.op(), ops::kReshapes)) {
    // This names no sizes, so the parts may be uneven, as those of a vocabulary are.
    const int merged = rank - static_cast<int>(to.size());
    if (merged > 0 && split > merged &&
        std::equal(to.begin() + 1, to.end(), from.begin() + merged + 1)) {
      node.set_op("aten.flatten.using_ints");
      node.mutable_arguments()->DeleteSubrange(1, node.arguments_size() - 1);
      node.add_arguments()->set_integer(0);
      node.add_arguments()->set_integer(merged);
      return split - merged;
    }
    const std::optional<int> moved = SplitAfterReshape(from, to, split, parts);
    // These two name no sizes, and `squeeze` could take a part of size 1 for one to drop.
    if (!moved || name == "unsqueeze" || name == "flatten") return moved;
    if (name == "squeeze" || !node.arguments().rbegin()->has_list()) return std::nullopt;
    const int first = name == "unflatten" ? axis_at(1) : 0;
    return SetSizes(to, first, *moved, parts, *node.mutable_arguments()->rbegin()) ? moved
                                                                                   : std::nullopt;
  }
  if (name == "transpose") {
    return split == axis_at(1) ? axis_at(2) : split == axis_at(2) ? axis_at(1) : split;
  }
  if (name == "permute" && node.arguments_size() == 2) {
    const auto& order = node.arguments(1).list().items();
    const auto found = std::ranges::find(order, split, axis_of);
    return found == order.end() ? std::nullopt : std::optional<int>(found - order.begin());
  }
  if (name == "expand") {
    if (node.arguments_size() < 2 || node.arguments(1).list().items_size() != rank) {
      return std::nullopt;
    }
    v1::Argument::List& sizes = *node.mutable_arguments(1)->mutable_list();
    for (const int kept : {0, split}) sizes.mutable_items(kept)->set_integer(-1);
    return split;
  }
  const bool has_count = name == "chunk" || name.starts_with("split");
  const int axis = axis_at(has_count ? 2 : 1);
  if (name == "t" || axis == 0 || axis == split) return std::nullopt;
  return split - (std::ssize(to) < rank && axis < split ? 1 : 0);
}

}  // namespace gradmesh
