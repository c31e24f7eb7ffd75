// Implements the `slice` layer, which indexes its input as NumPy does.

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/box.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/layers/layers.h"
#include "common/compiler/layers/padding.h"

namespace gradmesh::layers {
namespace {

// One item of an index. A position is stored in `start`.
struct IndexItem {
  enum Kind { kRange, kPosition, kNewAxis, kEllipsis };

  bool takes_axis() const { return kind == kRange || kind == kPosition; }
  bool is_whole() const { return kind == kRange && !start && !stop && step == 1; }

  Kind kind = kRange;
  std::optional<int64_t> start;
  std::optional<int64_t> stop;
  int64_t step = 1;
};

absl::StatusOr<IndexItem> ParseIndexItem(std::string_view text) {
  if (text == "...") return IndexItem{.kind = IndexItem::kEllipsis};
  if (text == "None") return IndexItem{.kind = IndexItem::kNewAxis};
  std::vector<std::optional<int64_t>> numbers;
  bool is_valid = !text.empty();
  for (const std::string_view part : absl::StrSplit(text, ':')) {
    numbers.emplace_back();
    if (absl::StripAsciiWhitespace(part).empty()) continue;
    int32_t number = 0;
    is_valid &= absl::SimpleAtoi(part, &number);
    numbers.back() = number;
  }
  if (!is_valid || numbers.size() > 3 || (numbers.size() == 3 && numbers[2] == 0)) {
    return BadInput("its index has the item ", Quoted(text), ", but an item is a position, a ",
                    "range such as 1:-1 or ::2, None or ...");
  }
  if (numbers.size() == 1) return IndexItem{.kind = IndexItem::kPosition, .start = numbers[0]};
  numbers.resize(3);
  return IndexItem{.start = numbers[0], .stop = numbers[1], .step = numbers[2].value_or(1)};
}

// Returns the items of an index, with whole ranges in place of its ellipsis.
absl::StatusOr<std::vector<IndexItem>> ParseIndex(const LayerCall& call, const std::string& text) {
  constexpr size_t kMostItems = 32;
  std::vector<IndexItem> items;
  for (const std::string_view part : absl::StrSplit(text, ',')) {
    GM_ASSIGN_OR_RETURN(items.emplace_back(), ParseIndexItem(absl::StripAsciiWhitespace(part)));
    if (items.size() > kMostItems) return BadInput("its index has over ", kMostItems, " items");
  }
  const int64_t left =
      call.inputs()[0].rank() - std::ranges::count_if(items, &IndexItem::takes_axis);
  if (left < 0 || std::ranges::count(items, IndexItem::kEllipsis, &IndexItem::kind) > 1) {
    return BadInput("the index ", Quoted(text), " has too many items for its input ",
                    call.DescribeInput(0));
  }
  if (const auto ellipsis = std::ranges::find(items, IndexItem::kEllipsis, &IndexItem::kind);
      ellipsis != items.end()) {
    items.insert(items.erase(ellipsis), left, IndexItem());
  }
  if (items.front().is_whole()) return items;
  return BadInput("the index ", Quoted(text), " must keep all the rows of the batch; start it ",
                  "with \":\"");
}

// Returns the size that a range with a positive step leaves of `dim`. Ranges that drop equally many
// positions get the same symbol, so that x[:, 1:] fits x[:, :-1].
Dim SizeOfRange(const Dim& dim, const IndexItem& range) {
  const auto bound = [&](int64_t at) {
    return at < 0 ? Dim(std::max<int64_t>(0, dim.size + at),
                        absl::StrCat("max(0,", dim.symbol, at, ")"))
                  : Dim(std::min(dim.size, at), absl::StrCat("min(", dim.symbol, ",", at, ")"));
  };
  const int64_t start = range.start.value_or(0);
  const Dim begin = bound(start);
  const Dim end = range.stop ? bound(*range.stop) : dim;
  const int64_t size = CeilDiv(std::max<int64_t>(0, end.size - begin.size), range.step);
  if (!dim.varies()) return size;
  std::string symbol = absl::StrCat("max(0,", end.symbol, "-", begin.symbol, ")");
  if (start >= 0 && range.stop.value_or(-1) < 0) {
    const int64_t dropped = start - range.stop.value_or(0);
    symbol = dropped == 0 ? dim.symbol : absl::StrCat("(", dim.symbol, "-", dropped, ")");
  }
  if (range.step > 1) symbol = absl::StrCat("(", symbol, "+", range.step - 1, ")/", range.step);
  return {size, symbol};
}

GraphValue TakeRange(GraphBuilder& graph, GraphValue x, int axis, IndexItem range) {
  if (range.is_whole()) return x;
  padding::NeedEqualLengths(graph, x.shape[axis]);
  // LibTorch has no negative steps. Position i of an axis is position -1 - i of the flipped one.
  if (range.step < 0) {
    x = graph.Op("aten.flip.default", {x, std::vector{axis}}, x.shape, x.type);
    if (range.start) range.start = -1 - *range.start;
    if (range.stop) range.stop = -1 - *range.stop;
    range.step = -range.step;
  }
  Shape shape = x.shape;
  shape[axis] = SizeOfRange(shape[axis], range);
  return graph.Op("aten.slice.Tensor", {x, axis, range.start, range.stop, range.step}, shape,
                  x.type);
}

// Takes each row's last real step along axis 1, which `real` marks. An empty row gives zeros.
GraphValue TakeLastStep(GraphBuilder& graph, const GraphValue& x, const GraphValue& real) {
  const GraphValue seen = graph.Op("aten.cumsum.default", {real, 1}, real.shape, v1::INT64);
  const GraphValue lengths = graph.Op("aten.sum.dim_IntList", {real, std::vector{1}, true},
                                      WithLast(real.shape, 1), v1::INT64);
  const GraphValue has_ended = graph.Op("aten.eq.Tensor", {seen, lengths}, real.shape, v1::BOOL);
  GraphValue is_last =
      graph.Op("aten.logical_and.default", {real, has_ended}, real.shape, v1::BOOL);
  while (is_last.rank() < x.rank()) is_last = graph.Unsqueeze(is_last, -1);
  const GraphValue last = graph.Op("aten.where.ScalarOther", {is_last, x, 0}, x.shape, x.type);
  return graph.Op("aten.sum.dim_IntList", {last, std::vector{1}}, WithoutAxis(x.shape, 1), x.type);
}

GraphValue TakePosition(GraphBuilder& graph, const GraphValue& x, int axis, int64_t position) {
  if (position == -1 && axis == 1 && x.shape[0] == Dim::Rows() && x.type != v1::BOOL) {
    if (const std::optional<GraphValue> real = padding::RealPositions(graph, x.shape[1])) {
      return TakeLastStep(graph, x, *real);
    }
  }
  // A row's real positions come first, so padding cannot move the position 0.
  if (position != 0) padding::NeedEqualLengths(graph, x.shape[axis]);
  return graph.Op("aten.select.int", {x, axis, position}, WithoutAxis(x.shape, axis), x.type);
}

}  // namespace

absl::StatusOr<GraphValue> Slice(const LayerCall& call, const v1::Layer::Slice& options) {
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(GraphValue y, call.OnlyInputAsItIs());
  GM_ASSIGN_OR_RETURN(const std::vector<IndexItem> items, ParseIndex(call, options.index()));
  const bool takes_first_step =
      items.size() > 1 && items[1].kind == IndexItem::kPosition && items[1].start == 0;
  if (!takes_first_step) call.WarnIfMasked();
  int axis = 0;
  for (const IndexItem& item : items) {
    bool is_empty = false;
    if (item.kind == IndexItem::kNewAxis) {
      y = graph.Unsqueeze(y, axis++);
    } else if (item.kind == IndexItem::kRange) {
      y = TakeRange(graph, y, axis, item);
      is_empty = y.shape[axis++].size == 0;
    } else {
      const int64_t position = item.start.value_or(0);
      is_empty = position < -y.shape[axis].size || position >= y.shape[axis].size;
      y = TakePosition(graph, y, axis, position);
    }
    if (is_empty) {
      return BadInput("the index ", Quoted(options.index()), " selects nothing of its input ",
                      call.DescribeInput(0));
    }
  }
  y.mask = -1;
  return y;
}

}  // namespace gradmesh::layers
