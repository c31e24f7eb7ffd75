#include "common/compiler/frontend/exported.h"

#include <cmath>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/sizes.h"
#include "common/compiler/ir/verify.h"
#include "common/compiler/ops/registry.h"
#include "common/job/resolve.h"

namespace gradmesh {
namespace {

using Symbols = std::map<std::string, Dim>;

bool TakesWholeNumbers(const v1::Value& input) {
  return input.type() == v1::INT64 || input.type() == v1::INT32;
}

// Learns from one input what the Program's symbols stand for in this data.
absl::Status BindShape(const v1::Value& input, const Shape& feature, Symbols& symbols) {
  const Shape wanted = ShapeOf(input);
  // One value for each row may be [B] or [B, 1].
  const bool is_single = feature.size() == 1 || (feature.size() == 2 && feature[1] == 1);
  Shape given = feature;
  if (is_single && (wanted.size() == 1 || wanted.size() == 2)) given.resize(wanted.size(), 1);
  bool fits = wanted.size() == given.size();
  for (size_t d = 0; fits && d < wanted.size(); ++d) {
    const Dim& dim = wanted[d];
    fits = (dim.varies() ? symbols.emplace(dim.symbol, given[d]).first->second : dim) == given[d];
  }
  if (fits) return absl::OkStatus();
  Shape bound;
  for (const Dim& dim : wanted) bound.push_back(Substituted(dim, symbols));
  return BadInput("its input ", Quoted(input.feature()), " has the shape ", FormatShape(bound),
                  ", but the feature has ", FormatShape(feature));
}

absl::Status BindInput(const v1::DataSpec& data, const v1::Value& input, const GraphBuilder& graph,
                       Symbols& symbols) {
  const std::string& name = input.feature();
  if (!data.features().contains(name)) {
    return BadInput("there is no feature for its input ", Quoted(name), "; ",
                    Suggest(name, FeatureNames(data)));
  }
  if (data.features().at(name).has_sparse() != (input.form() == v1::Value::SPARSE)) {
    return BadInput("its input ", Quoted(name),
                    " and the feature of that name must both be sparse, or both dense");
  }
  const v1::FeatureSummary& summary = graph.SummaryOf(name);
  if (TakesWholeNumbers(input) && summary.has_fraction()) {
    return BadInput(summary.fraction().place(), ": found ",
                    FormatNumber(summary.fraction().value()), ", but the input ", Quoted(name),
                    " takes whole numbers");
  }
  for (const v1::Cell* cell : {&summary.smallest(), &summary.largest()}) {
    if (TakesWholeNumbers(input) && summary.is_float64() && std::abs(cell->value()) >= 0x1p53) {
      return BadInput(cell->place(), ": found about ", FormatNumber(cell->value()),
                      ", but the input ", Quoted(name),
                      " takes whole numbers, which are read exactly only below 2^53");
    }
  }
  return BindShape(input, graph.FeatureShape(name), symbols);
}

// If an output is a sigmoid or a softmax, records its logits, so that a cross-entropy can use them.
void RecordLogits(const v1::Graph& graph, GraphValue& output) {
  for (const v1::Node& node : graph.nodes()) {
    if (node.results(0) != output.id || InputsOf(node).empty()) continue;
    const auto is_last = [&](int64_t axis) { return axis == -1 || axis == output.rank() - 1; };
    const bool is_softmax = ops::Is(node, {"aten.softmax", "aten._softmax"}) &&
                            is_last(ops::ArgumentOf(node, "dim").integer());
    if (!is_softmax && !ops::Is(node, {"aten.sigmoid"})) return;
    output.activation = is_softmax ? "softmax" : "sigmoid";
    output.logits = InputsOf(node)[0];
  }
}

}  // namespace

v1::DataSpec WithTypesOfInputs(v1::DataSpec data, const v1::Program& program) {
  for (const v1::Value& input : program.graph().values()) {
    if (!input.has_feature() || !data.features().contains(input.feature())) continue;
    v1::Feature& feature = data.mutable_features()->at(input.feature());
    if (feature.has_number() && !feature.number().has_dtype() &&
        (input.type() == v1::FLOAT64 || TakesWholeNumbers(input))) {
      feature.mutable_number()->set_dtype("float64");
    }
  }
  return data;
}

absl::StatusOr<std::map<std::string, GraphValue>> BindExported(const v1::DataSpec& data,
                                                               v1::Program& program,
                                                               GraphBuilder& graph) {
  GM_RETURN_IF_ERROR(VerifyProgram(program));
  program.mutable_graph()->clear_objectives();
  Symbols symbols = {{Dim::Rows().symbol, Dim::Rows()}};
  for (const v1::Value& value : program.graph().values()) {
    if (value.has_feature()) GM_RETURN_IF_ERROR(BindInput(data, value, graph, symbols));
  }
  for (v1::Value& value : *program.mutable_graph()->mutable_values()) {
    for (v1::Dimension& stored : *value.mutable_shape()) {
      const Dim dim = Substituted({stored.size(), stored.symbol()}, symbols);
      stored.set_size(dim.size);
      stored.set_symbol(dim.symbol);
    }
  }
  std::map<std::string, GraphValue> outputs;
  for (const auto& [name, id] : program.graph().outputs()) {
    RecordLogits(program.graph(), outputs[name] = graph.At(id));
  }
  return outputs;
}

}  // namespace gradmesh
