// Implements the layers that are random in training, and pass their input on otherwise.

#include <cmath>

#include "common/base/status.h"
#include "common/compiler/layers/layers.h"
#include "common/compiler/layers/tensors.h"

namespace gradmesh::layers {
namespace {

// In training, applies `op` to `x` and normal noise of the same shape.
GraphValue WithNoise(GraphBuilder& graph, std::string_view op, const GraphValue& x, double mean,
                     double stddev) {
  if (stddev == 0) return x;
  GraphValue noise = graph.Call("gradmesh.random",
                                {{"distribution", "normal"}, {"size", SizesOf(graph, x)}}, x.shape);
  noise = Combined(graph, "aten.mul.Scalar", noise, stddev);
  if (mean != 0) noise = Combined(graph, "aten.add.Scalar", noise, mean);
  GraphValue y =
      graph.Call("gradmesh.by_mode",
                 {{"training", Combined(graph, op, x, noise)}, {"evaluation", x}}, x.shape);
  y.mask = x.mask;
  return y;
}

}  // namespace

GraphValue DropoutFactors(GraphBuilder& graph, const GraphValue& x,
                          const std::vector<int64_t>& row_shape, double rate) {
  Shape shape = {x.shape[0]};
  shape.insert(shape.end(), row_shape.begin(), row_shape.end());
  std::vector<Arg> sizes = {graph.Size(x, 0)};
  sizes.insert(sizes.end(), row_shape.begin(), row_shape.end());
  const GraphValue ones = graph.Op("aten.new_ones.default", {x, sizes}, shape);
  return graph.Call("gradmesh.dropout", {{"x", ones}, {"rate", rate}}, shape);
}

absl::StatusOr<GraphValue> Dropout(const LayerCall& call, const v1::Layer::Dropout& options) {
  GM_ASSIGN_OR_RETURN(GraphValue x, call.OnlyInput());
  if (options.rate() == 0) return x;
  GraphValue y =
      call.graph().Call("gradmesh.dropout", {{"x", x}, {"rate", options.rate()}}, x.shape);
  y.mask = x.mask;
  return y;
}

absl::StatusOr<GraphValue> SpatialDropout(const LayerCall& call, int axes,
                                          const v1::Layer::Dropout& options) {
  GM_ASSIGN_OR_RETURN(GraphValue x, call.SpatialInput(axes));
  if (options.rate() == 0) return x;
  std::vector<int64_t> row_shape(axes, 1);
  GM_ASSIGN_OR_RETURN(row_shape.emplace_back(), call.FixedSize(0, -1));
  return Combined(call.graph(), "aten.mul.Tensor", x,
                  DropoutFactors(call.graph(), x, row_shape, options.rate()));
}

absl::StatusOr<GraphValue> GaussianNoise(const LayerCall& call,
                                         const v1::Layer::GaussianNoise& options) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput());
  return WithNoise(call.graph(), "aten.add.Tensor", x, 0, options.stddev());
}

absl::StatusOr<GraphValue> GaussianDropout(const LayerCall& call,
                                           const v1::Layer::Dropout& options) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput());
  const double variance = options.rate() / (1 - options.rate());
  return WithNoise(call.graph(), "aten.mul.Tensor", x, 1, std::sqrt(variance));
}

}  // namespace gradmesh::layers
