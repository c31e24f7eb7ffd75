#include "common/compiler/layers/sliding.h"

#include "absl/strings/str_cat.h"
#include "common/compiler/layers/padding.h"

namespace gradmesh::layers {
namespace {

// Applies an ATen operator to a tensor of integers and a number.
GraphValue Calculate(GraphBuilder& graph, std::string_view name, const GraphValue& x,
                     int64_t number) {
  return graph.Op(absl::StrCat("aten.", name), {x, number}, x.shape, v1::INT64);
}

}  // namespace

GraphValue Slide(GraphBuilder& graph, const GraphValue& x, const SlidingWindow& sliding,
                 const Shape& shape, Slider slide) {
  for (int axis = 2; axis < x.rank(); ++axis) padding::NeedEqualLengths(graph, x.shape[axis]);
  if (shape[1] == x.shape[1] || x.shape[0] != Dim::Rows()) return slide(sliding.strides, shape);
  const std::optional<GraphValue> real = padding::RealPositions(graph, x.shape[1]);
  if (!real) return slide(sliding.strides, shape);

  // The mask of the result is made from that of the input alone, so that a step can count its
  // losses without running the model.
  const int64_t window = sliding.window[0];
  const int64_t stride = sliding.strides[0];
  const Shape steps = {shape[0], shape[1]};
  const GraphValue sized = graph.Call("gradmesh.pool",
                                      {{"x", graph.Unsqueeze(graph.Cast(*real, v1::FLOAT32), -1)},
                                       {"method", "max"},
                                       {"window", Sizes{window}},
                                       {"strides", Sizes{stride}},
                                       {"padding", sliding.padding}},
                                      Appended(steps, 1));
  const GraphValue ones =
      graph.Op("aten.ones_like.default",
               {graph.Op("aten.squeeze.dim", {sized, -1}, steps), v1::INT64}, steps, v1::INT64);
  const GraphValue starts = Calculate(
      graph, "mul.Scalar",
      Calculate(graph, "sub.Scalar", Calculate(graph, "cumsum.default", ones, 1), 1), stride);
  const GraphValue lengths =
      graph.Op("aten.sum.dim_IntList", {real, Sizes{1}, true}, {shape[0], 1}, v1::INT64);
  GraphValue limits = lengths;
  if (sliding.padding == "valid") {
    // A row that is shorter than the window still gets one, unless it is empty.
    limits = graph.Op("aten.maximum.default",
                      {Calculate(graph, "sub.Scalar", lengths, window - 1),
                       Calculate(graph, "clamp_max.default", lengths, 1)},
                      lengths.shape, v1::INT64);
  }
  padding::SetRealPositions(graph, graph.Op("aten.lt.Tensor", {starts, limits}, steps, v1::BOOL));
  if (sliding.padding != "same" || window <= 2) return slide(sliding.strides, shape);

  // With a stride, the margin that "same" puts before a row depends on the row's length. So all
  // windows are computed, and each row picks its own.
  Sizes every_step = sliding.strides;
  every_step[0] = 1;
  Shape dense_shape = shape;
  dense_shape[1] = x.shape[1];
  const GraphValue dense = slide(every_step, dense_shape);
  const GraphValue last =
      Calculate(graph, "clamp_min.default", Calculate(graph, "sub.Scalar", lengths, 1), 0);
  const GraphValue margins = Calculate(
      graph, "rsub.Scalar", Calculate(graph, "remainder.Scalar", last, stride), window - 1);
  const GraphValue before =
      Calculate(graph, "floor_divide.Scalar", Calculate(graph, "clamp_min.default", margins, 0), 2);
  GraphValue picks = graph.Op("aten.sub.Tensor",
                              {Calculate(graph, "add.Scalar", starts, (window - 1) / 2), before},
                              steps, v1::INT64);
  picks = graph.Op("aten.minimum.default", {picks, last}, steps, v1::INT64);
  Sizes sizes = {-1, -1};
  while (picks.rank() < x.rank()) {
    sizes.push_back(shape[picks.rank()].size);
    picks = graph.Unsqueeze(picks, -1);
  }
  picks = graph.Op("aten.expand.default", {picks, sizes}, shape, v1::INT64);
  return graph.Op("aten.gather.default", {dense, 1, picks}, shape);
}

}  // namespace gradmesh::layers
