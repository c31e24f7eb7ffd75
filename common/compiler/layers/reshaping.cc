// Implements the layers that move or repeat values without changing them. As in Keras, each of them
// drops its input's mask.

#include <algorithm>
#include <cmath>
#include <ranges>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/layers/layers.h"
#include "common/compiler/layers/padding.h"
#include "common/compiler/layers/tensors.h"

namespace gradmesh::layers {
namespace {

Dim RowElements(const Shape& shape) {
  Dim all = shape[1];
  for (size_t d = 2; d < shape.size(); ++d) all = all.Times(shape[d]);
  return all;
}

}  // namespace

absl::StatusOr<GraphValue> Flatten(const LayerCall& call) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInputAsItIs());
  call.WarnIfMasked();
  for (const Dim& axis : x.shape | std::views::drop(1)) {
    padding::NeedEqualLengths(call.graph(), axis);
  }
  if (x.rank() == 1) return call.graph().Unsqueeze(x, 1);
  return call.graph().Op("aten.flatten.using_ints", {x, 1, -1}, {x.shape[0], RowElements(x.shape)},
                         x.type);
}

absl::StatusOr<GraphValue> Reshape(const LayerCall& call, const v1::Layer::Reshape& options) {
  GM_ASSIGN_OR_RETURN(const GraphValue flat, Flatten(call));
  const std::vector<int64_t> target(options.target_shape().begin(), options.target_shape().end());
  double stated = 1;
  for (const int64_t size : target) stated *= std::abs(size);
  int64_t fixed = 1;
  for (const Dim& dim : call.inputs()[0].shape) fixed *= dim.varies() ? 1 : dim.size;
  const Dim& elements = flat.shape[1];
  const auto open = std::ranges::count(target, -1);
  if (open > 1 || stated == 0 ||
      (open == 1 ? std::fmod(fixed, stated) != 0 : elements.varies() || fixed != stated)) {
    return BadInput("its input ", call.DescribeInput(0), " does not fit the target_shape ",
                    FormatShape(target),
                    ", which must hold as many elements for each row, and may have one -1");
  }
  Shape shape = {flat.shape[0]};
  for (const int64_t size : target) {
    shape.push_back(size >= 0
                        ? Dim(size)
                        : Dim(elements.size / static_cast<int64_t>(stated),
                              elements.varies() ? absl::StrCat(elements.symbol, "/", stated) : ""));
  }
  return call.graph().Op("aten.unflatten.int", {flat, 1, target}, shape, flat.type);
}

absl::StatusOr<GraphValue> Permute(const LayerCall& call, const v1::Layer::Permute& options) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInputAsItIs());
  std::vector<int> order = {0};
  order.insert(order.end(), options.dims().begin(), options.dims().end());
  if (!std::ranges::is_permutation(order, std::views::iota(0, x.rank()))) {
    return BadInput("its dims must name each axis from 1 to ", x.rank() - 1, " of its input ",
                    call.DescribeInput(0), " once");
  }
  call.WarnIfMasked();
  return call.graph().At(Permuted(call.graph(), x, order).id);
}

absl::StatusOr<GraphValue> RepeatVector(const LayerCall& call,
                                        const v1::Layer::RepeatVector& options) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput());
  if (x.rank() != 2) {
    return BadInput("it needs input of shape [B, features], but got ", call.DescribeInput(0));
  }
  call.WarnIfMasked();
  return call.graph().Op("aten.expand.default",
                         {call.graph().Unsqueeze(x, 1), std::vector{-1, options.n(), -1}},
                         {x.shape[0], options.n(), x.shape[1]});
}

absl::StatusOr<GraphValue> ZeroPadding(const LayerCall& call, int axes,
                                       const v1::Layer::ZeroPadding& options) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.SpatialInput(axes));
  const int sides = 2 * axes;
  if (sides % options.padding_size() != 0) {
    return BadInput("its padding has ", options.padding_size(), " sizes; give one, one for each ",
                    "spatial axis, or two for each");
  }
  call.WarnIfMasked();
  const auto margin = [&](int side) -> int64_t {
    return options.padding(side * options.padding_size() / sides);
  };
  Shape shape = x.shape;
  // LibTorch lists the margins from the last axis to the first.
  std::vector<int64_t> margins = {0, 0};
  for (int axis = axes; axis > 0; --axis) {
    const int64_t before = margin(2 * axis - 2);
    const int64_t after = margin(2 * axis - 1);
    margins.insert(margins.end(), {before, after});
    if (before + after == 0) continue;
    Dim& dim = shape[axis];
    padding::NeedEqualLengths(call.graph(), dim);
    dim.size += before + after;
    if (dim.varies()) dim.symbol = absl::StrCat("(", dim.symbol, "+", before + after, ")");
  }
  return call.graph().Op("aten.constant_pad_nd.default", {x, margins}, shape);
}

}  // namespace gradmesh::layers
