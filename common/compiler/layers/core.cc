#include <algorithm>
#include <cmath>
#include <ranges>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/known_sizes.h"
#include "common/compiler/layers/activations.h"
#include "common/compiler/layers/layers.h"
#include "common/compiler/layers/padding.h"

namespace gradmesh::layers {
namespace {

Dim RowElements(const Shape& shape) {
  Dim all = shape[1];
  for (size_t d = 2; d < shape.size(); ++d) all = all.Times(shape[d]);
  return all;
}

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
  if (ids.type != v1::INT64 || ids.feature.empty()) {
    return BadInput("its input ", call.DescribeInput(0),
                    " does not hold ids; it must be an id, category or label feature");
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

absl::StatusOr<GraphValue> Dropout(const LayerCall& call, const v1::Layer::Dropout& options) {
  GM_ASSIGN_OR_RETURN(GraphValue x, call.OnlyInput());
  if (options.rate() == 0) return x;
  GraphValue y =
      call.graph().Call("gradmesh.dropout", {{"x", x}, {"rate", options.rate()}}, x.shape);
  y.mask = x.mask;
  return y;
}

absl::StatusOr<GraphValue> Flatten(const LayerCall& call) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput());
  call.WarnIfMasked();
  for (const Dim& axis : x.shape | std::views::drop(1)) {
    padding::NeedEqualLengths(call.graph(), axis);
  }
  if (x.rank() == 1) return call.graph().Unsqueeze(x, 1);
  return call.graph().Op("aten.flatten.using_ints", {x, 1, -1}, {x.shape[0], RowElements(x.shape)});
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
  return call.graph().Op("aten.unflatten.int", {flat, 1, target}, shape);
}

absl::StatusOr<GraphValue> Activation(const LayerCall& call, const v1::Layer::Activation& options) {
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput());
  return Activate(call.graph(), options.activation(), x);
}

}  // namespace gradmesh::layers
