#include "common/compiler/layers/padding.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/analysis.h"

namespace gradmesh::padding {
namespace {

bool CountsAsData(const v1::DataSpec& data) {
  return data.has_mask_padding() && !data.mask_padding();
}

// A Program of version 1 does not state the effect of padding, nor does that of a large model of
// transformers. An input such as `attention_mask` is then trusted to remove it.
bool ModuleIgnoresPadding(const v1::DataSpec& data, const v1::Graph& graph) {
  if (graph.has_ignores_padding()) return graph.ignores_padding();
  return std::ranges::any_of(graph.values(), [&](const v1::Value& value) {
    return value.has_feature() &&
           (value.feature().ends_with("mask") || data.features().at(value.feature()).has_mask());
  });
}

bool KeepsKerasNumbers(const v1::Layer& layer) {
  if (layer.has_time_distributed()) return KeepsKerasNumbers(layer.time_distributed());
  return layer.embedding().has_mask_zero() && !layer.embedding().mask_zero();
}

// Returns the first feature that has this axis. The model's inputs come before the labels, which a
// prediction lacks.
std::optional<GraphValue> FeatureAlong(const GraphBuilder& graph, const Dim& axis) {
  for (int id = 0; id < graph.graph().values_size(); ++id) {
    GraphValue tensor = graph.At(id);
    if (!tensor.feature.empty() && tensor.rank() > 1 && tensor.shape[1] == axis) return tensor;
  }
  return std::nullopt;
}

// Returns a BOOL that broadcasts to `shape`, and is false wherever an axis is padding.
std::optional<GraphValue> Broadcastable(GraphBuilder& graph, const Shape& shape) {
  std::optional<GraphValue> all;
  for (int axis = 1; axis < std::ssize(shape); ++axis) {
    if (shape[0] != Dim::Rows()) {
      NeedEqualLengths(graph, shape[axis]);
      continue;
    }
    std::optional<GraphValue> real = RealPositions(graph, shape[axis]);
    if (!real) continue;
    for (int other = 1; other < std::ssize(shape); ++other) {
      if (other != axis) real = graph.Unsqueeze(*real, other);
    }
    if (all) {
      Shape both = all->shape;
      both[axis] = shape[axis];
      real = graph.Op("aten.logical_and.default", {all, real}, both, v1::BOOL);
    }
    all = real;
  }
  return all;
}

// Makes the objective count its losses, since the default divisor assumes that all rows have
// equally many.
void CountLosses(v1::Objective& objective, GraphBuilder& builder) {
  const GraphValue losses = builder.At(objective.losses());
  const auto is_length = [](const Dim& dim) { return absl::StrContains(dim.symbol, "len("); };
  if (objective.has_counted() || std::ranges::none_of(losses.shape, is_length)) return;
  objective.set_counted(builder.Op("aten.ones_like.default", {losses}, losses.shape).id);
}

}  // namespace

void Begin(const v1::JobSpec& spec, GraphBuilder& graph) {
  if (CountsAsData(spec.data())) return;
  const auto length_of = [&](const std::string& feature) {
    const Shape shape = graph.HasFeature(feature) ? graph.FeatureShape(feature) : Shape();
    return shape.size() > 1 ? shape[1].symbol : "";
  };
  std::set<std::string>& symbols = graph.padding().symbols;
  for (const auto& [name, feature] : spec.data().features()) symbols.insert(length_of(name));
  symbols.erase("");
  std::set<std::string> plain_layers;
  for (const v1::Layer& layer : spec.model().layers()) {
    if (!KeepsKerasNumbers(layer) && !plain_layers.contains(layer.reuse())) continue;
    plain_layers.insert(layer.name());
    for (const std::string& input : layer.inputs()) symbols.erase(length_of(input));
  }
}

void NoteModule(const v1::DataSpec& data, GraphBuilder& graph) {
  const bool ignores_padding = ModuleIgnoresPadding(data, graph.graph());
  for (const v1::Value& value : graph.graph().values()) {
    if (!value.has_feature()) continue;
    // The exporter has measured with labels that are padded with the ignored index, and otherwise
    // with zeros.
    const bool is_as_measured =
        (!value.has_ignored_label() && !value.needs_zero_padding()) ||
        graph.SummaryOf(value.feature()).pad_value() == value.ignored_label();
    if (ignores_padding && is_as_measured) continue;
    for (const Dim& axis : ShapeOf(value)) NeedEqualLengths(graph, axis);
  }
}

absl::Status Finish(const v1::JobSpec& spec, v1::Graph& graph, GraphBuilder& builder) {
  const std::optional<std::string>& scope = builder.padding().needs_equal_lengths;
  const bool has_lengths = std::ranges::any_of(spec.data().features(), [&](const auto& entry) {
    return builder.HasFeature(entry.first) && builder.SummaryOf(entry.first).lengths_key() != 0;
  });
  // A module that saw rows of one length must not be given padded ones later either.
  const bool is_inert = !scope && (has_lengths || !spec.model().has_program() ||
                                   ModuleIgnoresPadding(spec.data(), graph));
  graph.set_ignores_padding(is_inert || CountsAsData(spec.data()));
  if (!scope) return absl::OkStatus();
  const std::string cause = absl::StrCat("rows differ in length, and padding them would change ",
                                         scope->empty() ? "the module's result" : Quoted(*scope));
  const v1::Node* whole = FindRowMixing(graph);
  if (whole == nullptr) whole = FindBatchStatistics(graph);
  if (whole != nullptr) {
    return BadField("data.features", cause, "; but they cannot run apart, since ", whole->op(),
                    " in ", PlaceOf(*whole), " needs the whole batch. Mask the padding in ",
                    "the model, give the features a \"length\", or set data.mask_padding to false");
  }
  builder.Warn(cause + "; so each batch runs in groups of equal length, which is slower");
  for (v1::Objective& objective : *graph.mutable_objectives()) CountLosses(objective, builder);
  return absl::OkStatus();
}

void NoteNewLengths(const v1::DataSummary& data, v1::Graph& trained) {
  for (const v1::Value& value : trained.values()) {
    const auto summary = data.features().find(value.feature());
    if (summary != data.features().end() && summary->second.lengths_key() != 0 &&
        value.shape_size() > 1 && value.shape(1).symbol().empty()) {
      trained.set_ignores_padding(false);
    }
  }
}

bool IsPadded(const GraphBuilder& graph, const Dim& axis) {
  return std::ranges::any_of(graph.padding().symbols, [&](const std::string& length) {
    return absl::StrContains(axis.symbol, length);
  });
}

void NeedEqualLengths(GraphBuilder& graph, const Dim& axis) {
  std::optional<std::string>& scope = graph.padding().needs_equal_lengths;
  if (!scope && IsPadded(graph, axis)) scope = graph.scope();
}

std::optional<GraphValue> RealPositions(GraphBuilder& graph, const Dim& axis) {
  if (!IsPadded(graph, axis)) return std::nullopt;
  const std::map<std::string, int>& masks = graph.padding().masks;
  if (!masks.contains(axis.symbol)) {
    const std::optional<GraphValue> feature = FeatureAlong(graph, axis);
    if (!feature) {
      NeedEqualLengths(graph, axis);
      return std::nullopt;
    }
    SetRealPositions(graph, graph.Call("gradmesh.real_positions", {{"feature", feature}},
                                       {Dim::Rows(), axis}, v1::BOOL));
  }
  return graph.At(masks.at(axis.symbol));
}

void SetRealPositions(GraphBuilder& graph, const GraphValue& mask) {
  graph.padding().masks.try_emplace(mask.shape[1].symbol, mask.id);
}

bool HasKnownLengths(const GraphBuilder& graph, const Shape& shape) {
  return std::ranges::all_of(shape, [&](const Dim& axis) {
    if (!IsPadded(graph, axis)) return true;
    return shape[0] == Dim::Rows() && (graph.padding().symbols.contains(axis.symbol) ||
                                       graph.padding().masks.contains(axis.symbol));
  });
}

std::optional<GraphValue> Mask(GraphBuilder& graph, const Shape& shape,
                               const std::optional<GraphValue>& mask) {
  std::optional<GraphValue> real = Broadcastable(graph, shape);
  if (!real) return mask;
  if (mask) return graph.Op("aten.logical_and.default", {mask, real}, shape, v1::BOOL);
  if (real->shape == shape) return real;
  std::vector<int64_t> sizes;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const bool has_size = real->shape[axis] == shape[axis];
    if (!has_size && shape[axis].varies()) {
      for (const Dim& each : shape) NeedEqualLengths(graph, each);
      return std::nullopt;
    }
    sizes.push_back(has_size ? -1 : shape[axis].size);
  }
  return graph.Op("aten.expand.default", {real, sizes}, shape, v1::BOOL);
}

std::optional<GraphValue> StepMask(GraphBuilder& graph, const GraphValue& x) {
  NeedEqualLengths(graph, x.shape.back());
  return Mask(graph, WithoutAxis(x.shape, -1), graph.MaskOf(x));
}

GraphValue Fill(GraphBuilder& graph, const GraphValue& x, double value) {
  const std::optional<GraphValue> real = Broadcastable(graph, x.shape);
  if (!real) return x;
  GraphValue filled = graph.Op("aten.where.ScalarOther", {real, x, value}, x.shape);
  filled.mask = x.mask;
  return filled;
}

}  // namespace gradmesh::padding
