#include "common/compiler/layers/padding.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/passes/global_batch.h"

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

// The exporter has measured with labels that are padded with the ignored index, and otherwise with
// zeros.
bool IsPaddedAsMeasured(const v1::Value& feature, const GraphBuilder& graph) {
  return (!feature.has_ignored_label() && !feature.needs_zero_padding()) ||
         graph.SummaryOf(feature.feature()).pad_value() == feature.ignored_label();
}

bool TrainsOnPadding(const v1::DataSpec& data, const GraphBuilder& graph) {
  return graph.graph().trains_on_padding() && !data.has_mask_padding() &&
         std::ranges::all_of(graph.graph().values(), [&](const v1::Value& value) {
           return !graph.HasFeature(value.feature()) || IsPaddedAsMeasured(value, graph);
         });
}

// Returns a node that mixes rows and needs a value that follows a padded length, or null. Groups of
// different lengths cannot agree on such a value, though they can on a sum over their positions.
const v1::Node* FindMixingOfLengths(const GraphBuilder& builder) {
  if (FindRowMixing(builder.graph()) == nullptr) return nullptr;
  const v1::Program lowered = ApplyGlobalBatch(builder.program());
  const v1::Graph& graph = lowered.graph();
  const std::vector<bool> trains = NodesNeededFor(graph, TrainingResults(graph));
  const std::vector<bool> evaluates = NodesNeededFor(graph, EvaluationResults(graph));
  const auto is_padded = [&](const Dim& axis) { return IsPadded(builder, axis); };
  std::vector<bool> follows_length(graph.values_size());
  for (int n = 0; n < graph.nodes_size(); ++n) {
    if (!trains[n] && !evaluates[n]) continue;
    const v1::Node& node = graph.nodes(n);
    bool reads_length = false;
    bool reads_own_rows = false;
    for (const int value : InputsOf(node)) {
      reads_length |= follows_length[value];
      reads_own_rows |= graph.values(value).has_row_dimension() && !graph.values(value).is_global();
    }
    bool follows = reads_length && !reads_own_rows;
    if (ops::Is(node, {"aten.sym_size"})) {
      const Shape shape = ShapeOf(graph.values(ops::ArgumentOf(node, "self").value()));
      int64_t axis = ops::ArgumentOf(node, "dim").integer();
      if (axis < 0) axis += std::ssize(shape);
      follows = axis >= 0 && axis < std::ssize(shape) && is_padded(shape[axis]);
    }
    for (const int result : node.results()) {
      follows_length[result] =
          follows || std::ranges::any_of(ShapeOf(graph.values(result)), is_padded);
      if (follows_length[result] && graph.values(result).is_global()) {
        return &builder.graph().nodes(node.origin());
      }
    }
  }
  return nullptr;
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
  const bool has_only_own_losses = std::ranges::none_of(spec.losses(), &v1::LossSpec::has_loss);
  if (CountsAsData(spec.data()) || (has_only_own_losses && TrainsOnPadding(spec.data(), graph))) {
    return;
  }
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
  if (TrainsOnPadding(data, graph)) return;
  const bool ignores_padding = ModuleIgnoresPadding(data, graph.graph());
  for (const v1::Value& value : graph.graph().values()) {
    if (!value.has_feature() || (ignores_padding && IsPaddedAsMeasured(value, graph))) continue;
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
  const v1::Node* whole = FindMixingOfLengths(builder);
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
