#include "common/compiler/frontend/ignored_labels.h"

#include <algorithm>

#include "common/compiler/ir/analysis.h"

namespace gradmesh {
namespace {

std::optional<int64_t> IgnoredByModule(const v1::Graph& graph, const std::string& feature) {
  for (const v1::Value& value : graph.values()) {
    if (value.feature() == feature && value.has_ignored_label()) return value.ignored_label();
  }
  return std::nullopt;
}

}  // namespace

bool IndexesEmbeddingTable(const v1::ModelSpec& model, const v1::Graph& graph,
                           const std::string& feature) {
  const auto reads = [&](const v1::Layer& layer) {
    return std::ranges::count(layer.inputs(), feature) > 0;
  };
  return std::ranges::any_of(model.layers(), reads) || FindLookups(graph).contains(feature);
}

std::optional<int64_t> IgnoredLabel(const v1::LossSpec& loss, const v1::DataSpec& data,
                                    const v1::Graph& graph) {
  if (!loss.loss().has_sparse_categorical_crossentropy()) return std::nullopt;
  const std::optional<int64_t> of_module = IgnoredByModule(graph, loss.label());
  if (!loss.has_ignore_class()) return of_module;
  // A label feature numbers its classes from 0, and stores an ignored label as a number apart.
  return data.features().at(loss.label()).has_label() ? of_module.value_or(-1)
                                                      : loss.ignore_class();
}

void PadLabelsWithIgnored(const v1::JobSpec& spec, const v1::Graph& graph, v1::DataSpec& data) {
  for (auto& [name, feature] : *data.mutable_features()) {
    if (!feature.has_id() || feature.id().has_pad_value()) continue;
    std::optional<int64_t> ignored = IgnoredByModule(graph, name);
    for (const v1::LossSpec& loss : spec.losses()) {
      if (loss.label() == name && loss.has_ignore_class()) ignored = loss.ignore_class();
    }
    if (ignored && !IndexesEmbeddingTable(spec.model(), graph, name)) {
      feature.mutable_id()->set_pad_value(*ignored);
    }
  }
}

}  // namespace gradmesh
