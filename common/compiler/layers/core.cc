#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/known_sizes.h"
#include "common/compiler/layers/activations.h"
#include "common/compiler/layers/layers.h"
#include "common/compiler/layers/tensors.h"

namespace gradmesh::layers {
namespace {

absl::StatusOr<int64_t> RowsForIds(const v1::FeatureSummary& ids) {
  if (ids.vocabulary_size() > 0) return ids.vocabulary_size();
  // An id that needs an embedding table far larger than the data is probably a raw key or a
  // mistake.
  const double most_rows = std::clamp(100.0 * ids.train_values(), 1e7, 0x1p32);
  if (static_cast<double>(LargestKnownId(ids)) >= most_rows) {
    return BadInput(ids.largest().place(), ": the id ", FormatNumber(ids.largest().value()),
                    " would make a table of far more rows than the data has ids; use a category ",
                    "feature, or state input_dim");
  }
  return LargestKnownId(ids) + 1;
}

}  // namespace

absl::StatusOr<GraphValue> Dense(const LayerCall& call, const v1::Layer::Dense& options) {
  GraphBuilder& graph = call.graph();
  GM_RETURN_IF_ERROR(call.ExpectInputs(1, 1));
  GM_ASSIGN_OR_RETURN(const GraphValue x,
                      call.inputs()[0].sparse ? call.inputs()[0] : call.Floats(0, 2));
  GM_ASSIGN_OR_RETURN(const int64_t width, call.FixedSize(0, -1));
  GM_ASSIGN_OR_RETURN(const GraphValue kernel,
                      call.Weight("kernel", {width, options.units()},
                                  {options.kernel_initializer(), options.kernel_regularizer()}));
  GM_ASSIGN_OR_RETURN(const std::optional<GraphValue> bias,
                      call.WeightIf(options.use_bias(), "bias", {options.units()},
                                    {options.bias_initializer(), options.bias_regularizer()}));
  const Shape shape = WithLast(x.shape, options.units());
  GraphValue y =
      x.sparse ? graph.Call("gradmesh.sparse_matmul", {{"table", kernel}, {"ids", x}}, shape)
               : graph.Call("gradmesh.linear",
                            {{"x", x}, {"weight", kernel}, {"bias", bias}, {"transposed", false}},
                            shape);
  if (x.sparse && bias) y = graph.Op("aten.add.Tensor", {y, bias}, shape);
  y.mask = x.mask;
  GM_ASSIGN_OR_RETURN(y, Activate(graph, options.activation(), y));
  call.AddActivityPenalty(y, options.activity_regularizer());
  return y;
}

absl::StatusOr<GraphValue> Embedding(const LayerCall& call, const v1::Layer::Embedding& options) {
  GM_RETURN_IF_ERROR(call.ExpectInputs(1, 1));
  const GraphValue& ids = call.inputs()[0];
  if (ids.type != v1::INT64) {
    return BadInput("its input ", call.DescribeInput(0),
                    " does not hold ids; it must be an id, category or label feature, a slice of "
                    "one, or the bins of a discretization");
  }
  if (ids.feature.empty() && !options.has_input_dim()) {
    return BadInput("its input ", call.DescribeInput(0), " is not a feature, so state input_dim");
  }
  int64_t rows = options.input_dim();
  if (!options.has_input_dim()) {
    GM_ASSIGN_OR_RETURN(rows, RowsForIds(call.graph().SummaryOf(ids.feature)));
  }
  GM_ASSIGN_OR_RETURN(
      const GraphValue table,
      call.Weight("embeddings", {rows, options.output_dim()},
                  {options.embeddings_initializer(), options.embeddings_regularizer()}));
  GraphValue y =
      call.graph().Call("gradmesh.lookup", {{"table", table}, {"ids", ids}, {"frozen_row", -1}},
                        Appended(ids.shape, options.output_dim()));
  if (options.mask_zero()) {
    y.mask = call.graph().Op("aten.ne.Scalar", {ids, 0}, ids.shape, v1::BOOL).id;
  }
  return y;
}

absl::StatusOr<GraphValue> Activation(const LayerCall& call, const v1::Layer::Activation& options) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput());
  return Activate(call.graph(), options.activation(), x);
}

absl::StatusOr<GraphValue> Relu(const LayerCall& call, const v1::Layer::Relu& options) {
  GraphBuilder& graph = call.graph();
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput());
  GraphValue y = graph.Op("aten.threshold.default", {x, options.threshold(), 0}, x.shape);
  y.mask = x.mask;
  if (options.has_max_value()) {
    y = Combined(graph, "aten.clamp_max.default", y, options.max_value());
  }
  if (options.negative_slope() == 0) return y;
  const GraphValue below = Combined(graph, "aten.clamp_max.default",
                                    Combined(graph, "aten.sub.Scalar", x, options.threshold()), 0);
  return Combined(graph, "aten.add.Tensor", y,
                  Combined(graph, "aten.mul.Scalar", below, options.negative_slope()));
}

absl::StatusOr<GraphValue> LeakyRelu(const LayerCall& call, const v1::Layer::LeakyRelu& options) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput());
  return Combined(call.graph(), "aten.leaky_relu.default", x, options.negative_slope());
}

}  // namespace gradmesh::layers
