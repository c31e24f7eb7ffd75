#include "common/base/status.h"
#include "common/compiler/layers/layers.h"
#include "common/compiler/layers/padding.h"

namespace gradmesh::layers {
namespace {

absl::StatusOr<GraphValue> Sequence(const LayerCall& call, int index) {
  GM_ASSIGN_OR_RETURN(GraphValue x, call.Floats(index, 3));
  if (x.rank() == 3) return x;
  return BadInput("it needs input of shape [B, steps, features], but got ",
                  call.DescribeInput(index));
}

absl::StatusOr<GraphValue> Project(const LayerCall& call, const v1::Layer::Attention& options,
                                   std::string_view op, const std::string& name,
                                   const GraphValue& x, const std::vector<int64_t>& kernel_shape,
                                   const Shape& shape) {
  const int inputs = op == "gradmesh.to_heads" ? 1 : 2;
  const std::vector<int64_t> bias_shape(kernel_shape.begin() + inputs, kernel_shape.end());
  GM_ASSIGN_OR_RETURN(const GraphValue kernel,
                      call.Weight(name + "/kernel", kernel_shape,
                                  {.initializer = options.kernel_initializer(),
                                   .regularizer = options.kernel_regularizer(),
                                   .input_dimensions = inputs}));
  GM_ASSIGN_OR_RETURN(const std::optional<GraphValue> bias,
                      call.WeightIf(options.use_bias(), name + "/bias", bias_shape,
                                    {options.bias_initializer(), options.bias_regularizer()}));
  return call.graph().Call(op, {{"x", x}, {"weight", kernel}, {"bias", bias}}, shape);
}

// Returns an attention mask of shape [B, 1, queries or 1, keys or 1], or nothing if none is needed.
std::optional<GraphValue> PaddingMask(GraphBuilder& graph, const GraphValue& query,
                                      const GraphValue& value, const GraphValue& key,
                                      bool is_causal) {
  // Under a causal mask, no real query sees the padding of its own sequence.
  const bool sees_padding = !is_causal || query.shape[1] != key.shape[1];
  const std::optional<GraphValue> of_values =
      sees_padding ? padding::StepMask(graph, value) : graph.MaskOf(value);
  const std::optional<GraphValue> of_keys =
      key.mask == value.mask ? std::nullopt : graph.MaskOf(key);
  std::optional<GraphValue> all;
  for (const auto& [steps, new_axis] :
       {std::pair{graph.MaskOf(query), 2}, {of_values, 1}, {of_keys, 1}}) {
    if (!steps) continue;
    const GraphValue mask = graph.Unsqueeze(graph.Unsqueeze(*steps, new_axis), 1);
    all = all ? graph.Op("aten.logical_and.default", {all, mask},
                         WithLast(all->shape, key.shape[1]), v1::BOOL)
              : mask;
  }
  return all;
}

}  // namespace

absl::StatusOr<GraphValue> Attention(const LayerCall& call, const v1::Layer::Attention& options) {
  GM_RETURN_IF_ERROR(call.ExpectInputs(1, 3));
  const int last = static_cast<int>(call.inputs().size()) - 1;
  GM_ASSIGN_OR_RETURN(const GraphValue query, Sequence(call, 0));
  GM_ASSIGN_OR_RETURN(const GraphValue value, Sequence(call, std::min(1, last)));
  GM_ASSIGN_OR_RETURN(const GraphValue key, Sequence(call, last));
  if (key.shape[1] != value.shape[1]) {
    return BadInput("its value ", call.DescribeInput(1), " and its key ", call.DescribeInput(2),
                    " must have as many steps");
  }
  const int64_t heads = options.num_heads();
  const int64_t value_size = options.has_value_dim() ? options.value_dim() : options.key_dim();
  const auto to_heads = [&](const std::string& name, const GraphValue& x, int64_t size) {
    return Project(call, options, "gradmesh.to_heads", name, x, {x.shape[2].size, heads, size},
                   {x.shape[0], heads, x.shape[1], size});
  };
  GM_ASSIGN_OR_RETURN(const GraphValue queries, to_heads("query", query, options.key_dim()));
  GM_ASSIGN_OR_RETURN(const GraphValue keys, to_heads("key", key, options.key_dim()));
  GM_ASSIGN_OR_RETURN(const GraphValue values, to_heads("value", value, value_size));
  const GraphValue mixed = call.graph().Call(
      "gradmesh.attention",
      {{"query", queries},
       {"key", keys},
       {"value", values},
       {"mask", PaddingMask(call.graph(), query, value, key, options.use_causal_mask())},
       {"dropout_rate", options.dropout()},
       {"causal", options.use_causal_mask()}},
      WithLast(queries.shape, value_size));
  const int64_t width = options.has_output_shape() ? options.output_shape() : query.shape[2].size;
  GM_ASSIGN_OR_RETURN(GraphValue y,
                      Project(call, options, "gradmesh.from_heads", "attention_output", mixed,
                              {heads, value_size, width}, WithLast(query.shape, width)));
  y.mask = query.mask;
  return y;
}

absl::StatusOr<GraphValue> PositionEmbedding(const LayerCall& call,
                                             const v1::Layer::PositionEmbedding& options) {
  GraphBuilder& graph = call.graph();
  GM_RETURN_IF_ERROR(call.ExpectInputs(1, 1));
  GM_ASSIGN_OR_RETURN(const GraphValue x, Sequence(call, 0));
  const int64_t steps = x.shape[1].size;
  const int64_t length =
      options.has_sequence_length() ? options.sequence_length() : graph.SizeInTraining(x.shape[1]);
  if (length < steps && options.has_sequence_length()) {
    return BadInput("its sequence_length is ", length, ", but its input ", call.DescribeInput(0),
                    " has up to ", steps, " steps");
  }
  GM_ASSIGN_OR_RETURN(GraphValue table, call.Weight("embeddings", {length, x.shape[2].size},
                                                    {options.initializer()}));
  if (!options.has_sequence_length() && x.shape[1].varies()) {
    // Positions that no training row has are unseen, and read as zeros.
    const std::vector<Arg> padding = {0, 0, 0, graph.Size(x, 1)};
    const Dim padded(length + steps, absl::StrCat(x.shape[1].symbol, "+", length));
    table = graph.Op("aten.constant_pad_nd.default", {table, padding}, {padded, x.shape[2]});
  }
  const GraphValue used =
      graph.Op("aten.narrow.default", {table, 0, 0, graph.Size(x, 1)}, WithoutAxis(x.shape, 0));
  GraphValue y = graph.Op("aten.expand_as.default", {used, x}, x.shape);
  y.mask = x.mask;
  return y;
}

}  // namespace gradmesh::layers
