#include "common/compiler/layers/layer_list.h"

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/layers/layers.h"
#include "common/job/reflection.h"

namespace gradmesh {
namespace {

using NamedValues = std::map<std::string, GraphValue>;

absl::StatusOr<GraphValue> AddLayer(const LayerCall& call, const v1::Layer& layer);

absl::StatusOr<GraphValue> TimeDistributed(const LayerCall& call, const v1::Layer& inner) {
  if (inner.has_name() || !inner.inputs().empty() || !inner.initial_state().empty() ||
      !inner.trainable()) {
    return BadInput("name, inputs and trainable belong beside time_distributed, not inside it");
  }
  if (inner.has_batch_normalization()) {
    return BadInput("batch_normalization takes a sequence as it is; leave out time_distributed");
  }
  if (inner.has_embedding()) return AddLayer(call, inner);
  GM_ASSIGN_OR_RETURN(const GraphValue x, call.OnlyInput(3));
  if (inner.has_dense() || inner.has_activation() || inner.has_dropout()) {
    return AddLayer(call, inner);
  }

  // The time axis is folded into the batch axis, so that the layer sees each step as a row.
  GraphBuilder& graph = call.graph();
  const auto fold = [&](const GraphValue& tensor) {
    Shape shape = WithoutAxis(tensor.shape, 1);
    shape[0] = tensor.shape[0].Times(tensor.shape[1]);
    return graph.Op("aten.flatten.using_ints", {tensor, 0, 1}, shape, tensor.type);
  };
  const auto unfold = [&](const GraphValue& tensor) {
    Shape shape = tensor.shape;
    shape[0] = x.shape[1];
    shape.insert(shape.begin(), x.shape[0]);
    return graph.Op("aten.unflatten.int",
                    {tensor, 0, std::vector{graph.Size(x, 0), graph.Size(x, 1)}}, shape,
                    tensor.type);
  };
  GraphValue steps = fold(x);
  if (x.mask >= 0 && x.rank() > 3) steps.mask = fold(graph.At(x.mask)).id;
  GM_ASSIGN_OR_RETURN(const GraphValue result, AddLayer(call.WithInput(steps), inner));
  GraphValue y = unfold(result);
  if (result.mask >= 0) {
    y.mask = unfold(graph.At(result.mask)).id;
  } else if (x.mask >= 0 && y.rank() == 3) {
    y.mask =
        x.rank() == 3
            ? x.mask
            : graph.Op("aten.any.dim", {graph.At(x.mask), 2}, WithoutAxis(y.shape, -1), v1::BOOL)
                  .id;
  }
  return y;
}

absl::StatusOr<GraphValue> AddLayer(const LayerCall& call, const v1::Layer& layer) {
  switch (layer.kind_case()) {
    case v1::Layer::kDense:
      return layers::Dense(call, layer.dense());
    case v1::Layer::kEmbedding:
      return layers::Embedding(call, layer.embedding());
    case v1::Layer::kDropout:
      return layers::Dropout(call, layer.dropout());
    case v1::Layer::kActivation:
      return layers::Activation(call, layer.activation());
    case v1::Layer::kAdd:
      return layers::Add(call);
    case v1::Layer::kConcatenate:
      return layers::Concatenate(call, layer.concatenate());
    case v1::Layer::kDot:
      return layers::Dot(call, layer.dot());
    case v1::Layer::kMultiply:
      return layers::Multiply(call);
    case v1::Layer::kFlatten:
      return layers::Flatten(call);
    case v1::Layer::kReshape:
      return layers::Reshape(call, layer.reshape());
    case v1::Layer::kLstm:
      return layers::Recurrent(call, "lstm", layer.lstm());
    case v1::Layer::kGru:
      return layers::Recurrent(call, "gru", layer.gru());
    case v1::Layer::kBidirectional:
      return layers::Bidirectional(call, layer.bidirectional());
    case v1::Layer::kTimeDistributed:
      return TimeDistributed(call, layer.time_distributed());
    case v1::Layer::kConv1D:
      return layers::Convolution(call, 1, layer.conv1d());
    case v1::Layer::kMaxPooling1D:
      return layers::Pooling(call, 1, "max", layer.max_pooling1d());
    case v1::Layer::kGlobalMaxPooling1D:
      return layers::GlobalPooling(call, 1, "max", layer.global_max_pooling1d());
    case v1::Layer::kAveragePooling1D:
      return layers::Pooling(call, 1, "average", layer.average_pooling1d());
    case v1::Layer::kGlobalAveragePooling1D:
      return layers::GlobalPooling(call, 1, "average", layer.global_average_pooling1d());
    case v1::Layer::kConv2D:
      return layers::Convolution(call, 2, layer.conv2d());
    case v1::Layer::kMaxPooling2D:
      return layers::Pooling(call, 2, "max", layer.max_pooling2d());
    case v1::Layer::kGlobalMaxPooling2D:
      return layers::GlobalPooling(call, 2, "max", layer.global_max_pooling2d());
    case v1::Layer::kAveragePooling2D:
      return layers::Pooling(call, 2, "average", layer.average_pooling2d());
    case v1::Layer::kGlobalAveragePooling2D:
      return layers::GlobalPooling(call, 2, "average", layer.global_average_pooling2d());
    case v1::Layer::kBatchNormalization:
      return layers::BatchNormalization(call, layer.batch_normalization());
    case v1::Layer::kLayerNormalization:
      return layers::LayerNormalization(call, layer.layer_normalization());
    case v1::Layer::kMultiHeadAttention:
      return layers::Attention(call, layer.multi_head_attention());
    case v1::Layer::kPositionEmbedding:
      return layers::PositionEmbedding(call, layer.position_embedding());
    case v1::Layer::kReuse:
    default:
      break;
  }
  return BadInput("\"reuse\" cannot stand inside another layer");
}

absl::StatusOr<std::vector<GraphValue>> Find(
    const google::protobuf::RepeatedPtrField<std::string>& names, const NamedValues& outputs,
    GraphBuilder& graph) {
  std::vector<GraphValue> terms;
  for (const std::string& name : names) {
    if (outputs.contains(name) || graph.HasFeature(name)) {
      terms.push_back(outputs.contains(name) ? outputs.at(name) : graph.Feature(name));
      continue;
    }
    std::vector<std::string> known;
    for (const auto& [other, tensor] : outputs) known.push_back(other);
    return BadInput("no earlier layer gives ", Quoted(name), " (a state needs return_state); ",
                    Suggest(name, known));
  }
  return terms;
}

// Returns the layer that defines the kind and variables of the next layer, following `reuse`.
// `owners` has that answer for each earlier layer.
absl::StatusOr<const v1::Layer*> OwnerOfNext(const v1::ModelSpec& model,
                                             const std::vector<const v1::Layer*>& owners) {
  const int index = static_cast<int>(owners.size());
  const v1::Layer& layer = model.layers(index);
  if (!layer.has_reuse()) return &layer;
  if (!layer.trainable()) return BadInput("\"trainable\" belongs to the layer that it reuses");
  std::vector<std::string> names;
  for (int i = 0; i < index; ++i) {
    if (model.layers(i).name() == layer.reuse()) return owners[i];
    names.push_back(model.layers(i).name());
  }
  return BadInput("there is no earlier layer ", Quoted(layer.reuse()), " to reuse; ",
                  Suggest(layer.reuse(), names));
}

absl::Status AddNext(const v1::ModelSpec& model, std::vector<const v1::Layer*>& owners,
                     NamedValues& outputs, GraphBuilder& graph) {
  const v1::Layer& layer = model.layers(static_cast<int>(owners.size()));
  graph.SetScope(layer.name());
  GM_ASSIGN_OR_RETURN(const v1::Layer* owner, OwnerOfNext(model, owners));
  owners.push_back(owner);
  GM_ASSIGN_OR_RETURN(std::vector<GraphValue> inputs, Find(layer.inputs(), outputs, graph));
  GM_ASSIGN_OR_RETURN(std::vector<GraphValue> state, Find(layer.initial_state(), outputs, graph));
  if (!state.empty() && !owner->has_lstm() && !owner->has_gru() && !owner->has_bidirectional()) {
    return BadInput("only a recurrent layer takes an initial_state");
  }
  const LayerCall call(graph, layer, *owner, std::move(inputs), std::move(state), outputs);
  GM_ASSIGN_OR_RETURN(outputs[layer.name()], AddLayer(call, *owner));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<NamedValues> AddLayers(const v1::ModelSpec& model, GraphBuilder& graph) {
  NamedValues outputs;
  std::vector<const v1::Layer*> owners;
  for (int i = 0; i < model.layers_size(); ++i) {
    GM_RETURN_IF_ERROR(
        AtField(ItemPath("model.layers", i), Annotate("layer " + Quoted(model.layers(i).name()),
                                                      AddNext(model, owners, outputs, graph))));
  }
  return outputs;
}

}  // namespace gradmesh
