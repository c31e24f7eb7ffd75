#include <cmath>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/layers/activations.h"
#include "common/compiler/layers/layers.h"
#include "common/compiler/layers/padding.h"
#include "common/compiler/layers/sliding.h"

namespace gradmesh::layers {
namespace {

absl::StatusOr<Sizes> ForEachAxis(std::string_view name, std::span<const int32_t> given, int axes) {
  if (given.size() == 1) return Sizes(axes, given[0]);
  if (given.size() == axes) return Sizes(given.begin(), given.end());
  return BadInput("its ", name, " has ", given.size(), " sizes, but it works on ",
                  axes == 1 ? "one axis" : "two axes");
}

absl::StatusOr<Shape> WindowedShape(const LayerCall& call, const Sizes& window,
                                    const Sizes& strides, const std::string& padding) {
  Shape shape = call.inputs()[0].shape;
  for (size_t i = 0; i < window.size(); ++i) {
    Dim& dim = shape[i + 1];
    const int64_t lost = padding == "valid" ? window[i] - 1 : 0;
    if (dim.size <= lost) {
      return BadInput("its window ", FormatShape(window), " is larger than its input ",
                      call.DescribeInput(0), "; make it smaller, or set padding to same");
    }
    dim.size = CeilDiv(dim.size - lost, strides[i]);
    if (dim.varies() && lost > 0) dim.symbol = absl::StrCat("(", dim.symbol, "-", lost, ")");
    if (dim.varies() && strides[i] > 1) {
      dim.symbol = absl::StrCat("(", dim.symbol, "+", strides[i] - 1, ")/", strides[i]);
    }
  }
  return shape;
}

}  // namespace

absl::StatusOr<GraphValue> Convolution(const LayerCall& call, int axes,
                                       const v1::Layer::Convolution& options) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.SpatialInput(axes));
  call.WarnIfMasked();
  GM_ASSIGN_OR_RETURN(Sizes kernel_shape, ForEachAxis("kernel_size", options.kernel_size(), axes));
  GM_ASSIGN_OR_RETURN(const Sizes strides, ForEachAxis("strides", options.strides(), axes));
  GM_ASSIGN_OR_RETURN(const Sizes dilations,
                      ForEachAxis("dilation_rate", options.dilation_rate(), axes));
  const int64_t channels = x.shape.back().size;
  if (options.padding() == "causal" && axes != 1) {
    return BadInput("causal padding is only for conv1d");
  }
  if (channels % options.groups() != 0 || options.filters() % options.groups() != 0) {
    return BadInput("its ", options.groups(), " groups must divide both its ", options.filters(),
                    " filters and the channels of ", call.DescribeInput(0));
  }
  Sizes window(axes);
  for (int i = 0; i < axes; ++i) window[i] = (kernel_shape[i] - 1) * dilations[i] + 1;
  GM_ASSIGN_OR_RETURN(const Shape shape, WindowedShape(call, window, strides, options.padding()));

  kernel_shape.insert(kernel_shape.end(), {channels / options.groups(), options.filters()});
  GM_ASSIGN_OR_RETURN(const GraphValue kernel,
                      call.Weight("kernel", kernel_shape,
                                  {options.kernel_initializer(), options.kernel_regularizer()}));
  GM_ASSIGN_OR_RETURN(const std::optional<GraphValue> bias,
                      call.WeightIf(options.use_bias(), "bias", {options.filters()},
                                    {options.bias_initializer(), options.bias_regularizer()}));
  GraphBuilder& graph = call.graph();
  const auto convolve = [&](const Sizes& steps, const Shape& result) {
    return graph.Call("gradmesh.convolution",
                      {{"x", padding::Fill(graph, x, 0)},
                       {"weight", kernel},
                       {"bias", bias},
                       {"strides", steps},
                       {"dilations", dilations},
                       {"padding", options.padding()},
                       {"groups", options.groups()}},
                      result);
  };
  GraphValue y = Slide(graph, x, {window, strides, options.padding()},
                       WithLast(shape, options.filters()), convolve);
  GM_ASSIGN_OR_RETURN(y, Activate(graph, options.activation(), y));
  call.AddActivityPenalty(y, options.activity_regularizer());
  return y;
}

absl::StatusOr<GraphValue> Pooling(const LayerCall& call, int axes, const std::string& method,
                                   const v1::Layer::Pooling& options) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.SpatialInput(axes));
  call.WarnIfMasked();
  GM_ASSIGN_OR_RETURN(const Sizes window, ForEachAxis("pool_size", options.pool_size(), axes));
  GM_ASSIGN_OR_RETURN(const Sizes strides, options.strides().empty()
                                               ? window
                                               : ForEachAxis("strides", options.strides(), axes));
  GM_ASSIGN_OR_RETURN(const Shape shape, WindowedShape(call, window, strides, options.padding()));
  GraphBuilder& graph = call.graph();
  const auto pool = [&](const Sizes& steps, const Shape& result) {
    const auto pooled = [&](const GraphValue& tensor) {
      return graph.Call("gradmesh.pool",
                        {{"x", tensor},
                         {"method", method},
                         {"window", window},
                         {"strides", steps},
                         {"padding", options.padding()}},
                        WithLast(result, tensor.shape.back()));
    };
    if (method == "max") return padding::Fill(graph, pooled(padding::Fill(graph, x, -INFINITY)), 0);
    const std::optional<GraphValue> real = padding::Mask(graph, WithLast(x.shape, 1));
    if (!real) return pooled(x);
    const GraphValue shares = pooled(graph.Cast(*real, v1::FLOAT32));
    const GraphValue divisors = graph.Op("aten.clamp_min.default", {shares, 1e-12}, shares.shape);
    return graph.Op("aten.div.Tensor", {pooled(padding::Fill(graph, x, 0)), divisors}, result);
  };
  return Slide(graph, x, {window, strides, options.padding()}, shape, pool);
}

absl::StatusOr<GraphValue> GlobalPooling(const LayerCall& call, int axes, const std::string& method,
                                         const v1::Layer::GlobalPooling& options) {
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.SpatialInput(axes));
  const auto reduce = [&](std::string_view op, const GraphValue& tensor) {
    Shape shape = {tensor.shape[0], tensor.shape.back()};
    if (options.keepdims()) shape.insert(shape.begin() + 1, axes, 1);
    return graph.Op(
        op, {tensor, axes == 1 ? std::vector{1} : std::vector{1, 2}, options.keepdims()}, shape);
  };
  const bool keeps_mask = method != "max" && axes == 1;
  if (!keeps_mask) call.WarnIfMasked();
  const std::optional<GraphValue> real =
      padding::Mask(graph, WithoutAxis(x.shape, -1), keeps_mask ? graph.MaskOf(x) : std::nullopt);
  if (!real) return reduce(method == "max" ? "aten.amax.default" : "aten.mean.dim", x);
  if (method == "max") {
    const GraphValue largest = reduce("aten.amax.default", padding::Fill(graph, x, -INFINITY));
    // An empty row gives zeros.
    const GraphValue is_empty =
        graph.Op("aten.eq.Scalar", {largest, -double{INFINITY}}, largest.shape, v1::BOOL);
    return graph.Op("aten.masked_fill.Scalar", {largest, is_empty, 0}, largest.shape);
  }
  const GraphValue mask = graph.Unsqueeze(graph.Cast(*real, v1::FLOAT32), -1);
  const GraphValue sum =
      reduce("aten.sum.dim_IntList", graph.Op("aten.mul.Tensor", {x, mask}, x.shape));
  const GraphValue count = reduce("aten.sum.dim_IntList", mask);
  return graph.Op("aten.div.Tensor",
                  {sum, graph.Op("aten.clamp_min.default", {count, 1}, count.shape)}, sum.shape);
}

}  // namespace gradmesh::layers
