#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/layers/layers.h"
#include "common/compiler/layers/padding.h"
#include "common/compiler/layers/tensors.h"

namespace gradmesh::layers {
namespace {

absl::Status Mismatch(const LayerCall& call, int other, std::string_view rule) {
  return BadInput("its inputs ", call.DescribeInput(0), " and ", call.DescribeInput(other),
                  " do not fit: ", rule);
}

// As in Keras, an input of lower rank gains its missing dimensions after the batch dimension.
GraphValue ToRank(GraphBuilder& graph, GraphValue x, int rank) {
  while (x.rank() < rank) x = graph.Unsqueeze(x, 1);
  return x;
}

// Returns the id of the merged mask, or -1. As in Keras, a position is real if it is real in any
// input, and an input without a mask is real everywhere.
int MaskOfAny(GraphBuilder& graph, const std::vector<GraphValue>& inputs, const Shape& shape) {
  std::optional<GraphValue> any;
  for (const GraphValue& input : inputs) {
    const std::optional<GraphValue> mask = graph.MaskOf(input);
    if (!mask || mask->shape != WithoutAxis(shape, -1)) return -1;
    any = any && any->id != mask->id
              ? graph.Op("aten.logical_or.default", {any, mask}, mask->shape, v1::BOOL)
              : mask;
  }
  return any->id;
}

GraphValue FillPadding(GraphBuilder& graph, const GraphValue& x, double value) {
  if (x.mask < 0) return x;
  GraphValue filled = graph.Op("aten.where.ScalarOther",
                               {graph.Unsqueeze(graph.At(x.mask), -1), x, value}, x.shape);
  filled.mask = x.mask;
  return filled;
}

// Returns `x` with the values of `other` at its masked steps. `shape` is that of the result.
GraphValue OrWhereMasked(GraphBuilder& graph, const GraphValue& x, const GraphValue& other,
                         const Shape& shape) {
  if (x.mask < 0) return x;
  return graph.Op("aten.where.self", {graph.Unsqueeze(graph.At(x.mask), -1), x, other}, shape);
}

// With `skips_masked`, a masked step of one input takes the value of the other inputs, as in the
// maximum and the minimum of Keras.
absl::StatusOr<GraphValue> Elementwise(const LayerCall& call, std::string_view op,
                                       const std::vector<GraphValue>& inputs,
                                       bool skips_masked = false) {
  GraphBuilder& graph = call.graph();
  const int rank = std::ranges::max(inputs, {}, &GraphValue::rank).rank();
  GraphValue result = ToRank(graph, inputs[0], rank);
  for (int i = 1; i < std::ssize(inputs); ++i) {
    GraphValue next = ToRank(graph, inputs[i], rank);
    const std::optional<Shape> shape = BroadcastShape(result.shape, next.shape);
    if (!shape) {
      return Mismatch(call, i, "in each dimension the sizes of all inputs must be equal, or 1");
    }
    int mask = -1;
    if (skips_masked) {
      mask = MaskOfAny(graph, {result, next}, *shape);
      next = OrWhereMasked(graph, next, result, *shape);
      result = OrWhereMasked(graph, result, next, *shape);
    }
    result = graph.Op(op, {result, next}, *shape);
    result.mask = mask;
  }
  if (!skips_masked) result.mask = MaskOfAny(graph, inputs, result.shape);
  return result;
}

// Multiplies two inputs row by row, summing over one axis of each.
GraphValue Contract(GraphBuilder& graph, const GraphValue& a, int a_axis, const GraphValue& b,
                    int b_axis) {
  std::string a_letters = std::string("rabcdefghijklm").substr(0, a.rank());
  std::string b_letters = std::string("rABCDEFGHIJKLM").substr(0, b.rank());
  a_letters[a_axis] = b_letters[b_axis] = 'z';
  std::string result = a_letters + b_letters.substr(1);
  std::erase(result, 'z');
  Shape shape = WithoutAxis(a.shape, a_axis);
  for (const Dim& dim : WithoutAxis(WithoutAxis(b.shape, b_axis), 0)) shape.push_back(dim);
  return graph.Op("aten.einsum.default",
                  {absl::StrCat(a_letters, ",", b_letters, "->", result), std::vector{a, b}},
                  shape);
}

}  // namespace

absl::StatusOr<GraphValue> Add(const LayerCall& call) {
  GM_ASSIGN_OR_RETURN(const std::vector<GraphValue> inputs, call.MergedInputs());
  return Elementwise(call, "aten.add.Tensor", inputs);
}

absl::StatusOr<GraphValue> Subtract(const LayerCall& call) {
  GM_RETURN_IF_ERROR(call.ExpectInputs(2, 2));
  GM_ASSIGN_OR_RETURN(const std::vector<GraphValue> inputs, call.MergedInputs());
  return Elementwise(call, "aten.sub.Tensor", inputs);
}

absl::StatusOr<GraphValue> Average(const LayerCall& call) {
  GM_ASSIGN_OR_RETURN(const GraphValue sum, Add(call));
  return Combined(call.graph(), "aten.div.Scalar", sum, static_cast<int>(call.inputs().size()));
}

absl::StatusOr<GraphValue> Maximum(const LayerCall& call) {
  GM_ASSIGN_OR_RETURN(const std::vector<GraphValue> inputs, call.MergedInputs());
  return Elementwise(call, "aten.maximum.default", inputs, /*skips_masked=*/true);
}

absl::StatusOr<GraphValue> Minimum(const LayerCall& call) {
  GM_ASSIGN_OR_RETURN(const std::vector<GraphValue> inputs, call.MergedInputs());
  return Elementwise(call, "aten.minimum.default", inputs, /*skips_masked=*/true);
}

absl::StatusOr<GraphValue> Multiply(const LayerCall& call) {
  GM_ASSIGN_OR_RETURN(std::vector<GraphValue> inputs, call.MergedInputs());
  for (GraphValue& input : inputs) input = FillPadding(call.graph(), input, 1);
  GM_ASSIGN_OR_RETURN(const GraphValue product, Elementwise(call, "aten.mul.Tensor", inputs));
  return FillPadding(call.graph(), product, 0);
}

absl::StatusOr<GraphValue> Concatenate(const LayerCall& call,
                                       const v1::Layer::Concatenate& options) {
  GM_ASSIGN_OR_RETURN(const std::vector<GraphValue> inputs, call.MergedInputs());
  GM_ASSIGN_OR_RETURN(const int axis, call.Axis(0, options.axis()));
  Shape shape = inputs[0].shape;
  for (int i = 1; i < std::ssize(inputs); ++i) {
    const Shape& next = inputs[i].shape;
    if (next.size() != shape.size() || WithoutAxis(next, axis) != WithoutAxis(shape, axis)) {
      return Mismatch(call, i, absl::StrCat("they may differ only along axis ", axis));
    }
    if (shape[axis].varies() || next[axis].varies()) {
      shape[axis].symbol = absl::StrCat(shape[axis].ToString(), "+", next[axis].ToString());
    }
    shape[axis].size += next[axis].size;
  }
  GraphBuilder& graph = call.graph();
  // The padding of one input would lie between its steps and those of the next.
  padding::NeedEqualLengths(graph, shape[axis]);
  GraphValue joined = graph.Op("aten.cat.default", {inputs, axis}, shape);
  if (axis == joined.rank() - 1) {
    joined.mask = MaskOfAny(graph, inputs, shape);
  } else if (std::ranges::max(inputs, {}, &GraphValue::mask).mask >= 0) {
    std::vector<GraphValue> masks;
    for (const GraphValue& input : inputs) {
      if (input.mask >= 0) {
        masks.push_back(graph.At(input.mask));
        continue;
      }
      const GraphValue steps =
          graph.Op("aten.select.int", {input, -1, 0}, WithoutAxis(input.shape, -1));
      masks.push_back(graph.Op("aten.ones_like.default", {steps, v1::BOOL}, steps.shape, v1::BOOL));
    }
    joined.mask = graph.Op("aten.cat.default", {masks, axis}, WithoutAxis(shape, -1), v1::BOOL).id;
  }
  return joined;
}

absl::StatusOr<GraphValue> Dot(const LayerCall& call, const v1::Layer::Dot& options) {
  constexpr int kMostDimensions = 12;
  GraphBuilder& graph = call.graph();
  GM_RETURN_IF_ERROR(call.ExpectInputs(2, 2));
  GM_ASSIGN_OR_RETURN(const std::vector<GraphValue> inputs, call.MergedInputs());
  if (options.axes_size() > 2) {
    return BadInput("it has ", options.axes_size(), " axes; give one, or one for each input");
  }
  GM_ASSIGN_OR_RETURN(const int a_axis, call.Axis(0, options.axes(0)));
  GM_ASSIGN_OR_RETURN(const int b_axis, call.Axis(1, *options.axes().rbegin()));
  if (inputs[0].shape[a_axis] != inputs[1].shape[b_axis]) {
    return Mismatch(call, 1,
                    absl::StrCat("axis ", a_axis, " of the first and axis ", b_axis,
                                 " of the second must have the same size"));
  }
  if (std::max(inputs[0].rank(), inputs[1].rank()) > kMostDimensions) {
    return Mismatch(call, 1, absl::StrCat("the limit is ", kMostDimensions, " dimensions"));
  }
  const auto operand = [&](const GraphValue& input, int axis) {
    const GraphValue x =
        padding::IsPadded(graph, input.shape[axis]) ? padding::Fill(graph, input, 0) : input;
    return options.normalize() ? UnitVectors(graph, x, {axis}, 1e-7) : x;
  };
  const GraphValue a = operand(inputs[0], a_axis);
  const GraphValue b = operand(inputs[1], b_axis);
  if (a.rank() > 2 || b.rank() > 2) return Contract(graph, a, a_axis, b, b_axis);
  const GraphValue products = graph.Op("aten.mul.Tensor", {a, b}, a.shape);
  return graph.Op("aten.sum.dim_IntList", {products, std::vector{1}, true}, WithLast(a.shape, 1));
}

}  // namespace gradmesh::layers
