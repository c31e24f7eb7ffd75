#include "common/program/layer_list.h"

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/reflection.h"
#include "common/program/layers/layers.h"

namespace gradmesh {
namespace {

absl::StatusOr<Term> AddLayer(const LayerCall& call, const v1::Layer& layer) {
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
    case v1::Layer::KIND_NOT_SET:
      break;
  }
  return BadInput("it has no kind");
}

}  // namespace

absl::StatusOr<std::map<std::string, Term>> AddLayers(const v1::ModelSpec& model,
                                                      GraphBuilder& graph) {
  std::map<std::string, Term> outputs;
  for (int i = 0; i < model.layers_size(); ++i) {
    const v1::Layer& layer = model.layers(i);
    std::vector<Term> inputs;
    for (const std::string& name : layer.inputs()) {
      inputs.push_back(outputs.contains(name) ? outputs[name] : graph.Feature(name));
    }
    graph.SetScope(layer.name());
    const absl::StatusOr<Term> output = AddLayer(LayerCall(graph, layer, std::move(inputs)), layer);
    GM_RETURN_IF_ERROR(AtField(ItemPath("model.layers", i),
                               Annotate("layer " + Quoted(layer.name()), output.status())));
    outputs[layer.name()] = *output;
  }
  return outputs;
}

}  // namespace gradmesh
