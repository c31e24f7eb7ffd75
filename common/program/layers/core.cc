#include "common/base/status.h"
#include "common/base/text.h"
#include "common/program/layers/activations.h"
#include "common/program/layers/layers.h"
#include "common/program/operators.h"

namespace gradmesh::layers {
namespace {

absl::StatusOr<int64_t> RowsForIds(const v1::FeatureSummary& ids) {
  if (ids.vocabulary_size() > 0) return ids.vocabulary_size();
  // A table far larger than the data is more likely a raw key or a stray value than a wish.
  const double most_rows = std::clamp(100.0 * ids.train_values(), 1e7, 0x1p32);
  if (ids.largest().value() >= most_rows) {
    return BadInput(ids.largest().place(), ": the id ", FormatNumber(ids.largest().value()),
                    " would make a table of far more rows than the data has ids; use a category ",
                    "feature, or state input_dim");
  }
  return std::max<int64_t>(1, static_cast<int64_t>(ids.largest().value()) + 1);
}

}  // namespace

absl::StatusOr<Term> Dense(const LayerCall& call, const v1::Layer::Dense& options) {
  GraphBuilder& graph = call.graph();
  GM_RETURN_IF_ERROR(call.ExpectInputs(1, 1));
  GM_ASSIGN_OR_RETURN(const Term x, call.inputs()[0].sparse ? call.inputs()[0] : call.Floats(0, 2));
  if (x.shape.back().varies()) {
    return BadInput("the last dimension of its input ", call.DescribeInput(0),
                    " varies from row to row, but it must have one size");
  }
  GM_ASSIGN_OR_RETURN(const Term kernel,
                      call.Weight("kernel", {x.shape.back().size, options.units()},
                                  options.kernel_initializer(), options.kernel_regularizer()));
  std::optional<Term> bias;
  if (options.use_bias()) {
    GM_ASSIGN_OR_RETURN(bias, call.Weight("bias", {options.units()}, options.bias_initializer(),
                                          options.bias_regularizer()));
  }
  const Shape shape = WithLast(x.shape, options.units());
  Term y = x.sparse ? graph.Op(ops::kSparseMatmul, {kernel, x}, shape)
                    : graph.Op(ops::kLinear, {x, kernel, bias, /*transposed=*/false}, shape);
  if (x.sparse && bias) y = graph.Op("aten.add.Tensor", {y, bias}, shape);
  return Activate(graph, options.activation(), y);
}

absl::StatusOr<Term> Embedding(const LayerCall& call, const v1::Layer::Embedding& options) {
  GM_RETURN_IF_ERROR(call.ExpectInputs(1, 1));
  const Term& ids = call.inputs()[0];
  if (ids.type != v1::INT64 || ids.feature.empty()) {
    return BadInput("its input ", call.DescribeInput(0),
                    " does not hold ids; it must be an id, category or label feature");
  }
  int64_t rows = options.input_dim();
  if (!options.has_input_dim()) {
    GM_ASSIGN_OR_RETURN(rows, RowsForIds(call.graph().SummaryOf(ids.feature)));
  }
  GM_ASSIGN_OR_RETURN(const Term table, call.Weight("embeddings", {rows, options.output_dim()},
                                                    options.embeddings_initializer(),
                                                    options.embeddings_regularizer()));
  return call.graph().Op(ops::kLookup, {table, ids, /*frozen_row=*/-1},
                         Appended(ids.shape, options.output_dim()));
}

absl::StatusOr<Term> Dropout(const LayerCall& call, const v1::Layer::Dropout& options) {
  GM_ASSIGN_OR_RETURN(const Term x, call.OnlyInput());
  return options.rate() == 0 ? x : call.graph().Op(ops::kDropout, {x, options.rate()}, x.shape);
}

absl::StatusOr<Term> Activation(const LayerCall& call, const v1::Layer::Activation& options) {
  GM_ASSIGN_OR_RETURN(const Term x, call.OnlyInput());
  return Activate(call.graph(), options.activation(), x);
}

}  // namespace gradmesh::layers
