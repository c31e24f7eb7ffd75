#include "common/compiler/frontend/build.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/compiler/frontend/apply.h"
#include "common/compiler/frontend/conditions.h"
#include "common/compiler/frontend/data_checks.h"
#include "common/compiler/frontend/exported.h"
#include "common/compiler/frontend/objective.h"
#include "common/compiler/frontend/weight_checks.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/layers/layer_list.h"
#include "common/compiler/layers/padding.h"
#include "common/compiler/ops/registry.h"
#include "common/compiler/optimizer/settings.h"
#include "common/job/reflection.h"
#include "common/job/resolve.h"

namespace gradmesh {
namespace {

using Outputs = std::map<std::string, GraphValue>;

// Returns the value that a loss's `mask` names. An exported module's output OUTPUT_mask is the
// default.
absl::StatusOr<std::optional<GraphValue>> MaskOf(const v1::LossSpec& loss, const Outputs& outputs,
                                                 bool is_exported, GraphBuilder& builder) {
  const std::string name = loss.has_mask() ? loss.mask() : loss.output() + "_mask";
  if (is_exported && outputs.contains(name)) return outputs.at(name);
  if (!loss.has_mask()) return std::nullopt;
  if (builder.HasFeature(name)) return builder.Feature(name);
  return BadInput("the mask ", Quoted(name), " is neither a feature nor an output of a Program");
}

absl::Status AddLoss(const v1::JobSpec& spec, v1::LossSpec loss, const Outputs& outputs,
                     v1::Graph& graph, GraphBuilder& builder) {
  const std::string prefix = MetricPrefix(spec, loss);
  if (!loss.has_output() && !OnlyOutput(graph).empty()) loss.set_output(OnlyOutput(graph));
  if (!outputs.contains(loss.output())) {
    std::vector<std::string> names;
    for (const auto& [name, tensor] : outputs) names.push_back(name);
    return BadInput(loss.has_output() ? "the model has no output named " + Quoted(loss.output())
                                      : "give the \"output\" that this loss is for",
                    "; ", Suggest(loss.output(), names));
  }
  const GraphValue& output = outputs.at(loss.output());
  // A loss that the module has reduced over the batch mixes rows, so lowering takes it over the
  // global batch.
  if (!loss.has_loss() && !output.has_rows && FindRowMixing(graph, {{output.id}}) == nullptr) {
    return BadInput("the output ", Quoted(loss.output()), " with shape ", FormatShape(output.shape),
                    " must have a loss for each row or token");
  }
  builder.SetScope(loss.output());
  GM_ASSIGN_OR_RETURN(const std::optional<GraphValue> mask,
                      MaskOf(loss, outputs, spec.model().has_program(), builder));
  GM_ASSIGN_OR_RETURN(v1::Objective objective,
                      AddObjective(loss, spec.data(), output, mask, builder));
  objective.set_prefix(prefix);
  *graph.add_objectives() = std::move(objective);
  (*graph.mutable_outputs())[loss.output()] = output.id;
  return absl::OkStatus();
}

// Every pattern may be tried on every variable, here and in the planner.
absl::Status CheckPatternCount(const v1::JobSpec& spec, const v1::Program& program) {
  constexpr int64_t kMostMatches = 20'000'000;
  const int64_t patterns = PatternCount(spec.optimizer()) + spec.layout().map_size();
  if (patterns * program.variables_size() <= kMostMatches) return absl::OkStatus();
  return BadInput("optimizer.groups, exclude_from_weight_decay and layout.map have ",
                  Counted(patterns, "pattern"), " for ",
                  Counted(program.variables_size(), "variable"),
                  ", and the limit for their product is ", FormatCount(kMostMatches),
                  "; let each pattern match more variables");
}

absl::Status ApplyGroups(const v1::OptimizerSpec& optimizer, v1::Program& program) {
  const auto optimizers = OptimizersOf(optimizer, program);
  for (int v = 0; v < program.variables_size(); ++v) {
    const v1::OptimizerSpec& own = *optimizers[v];
    if (own.has_trainable() && !own.trainable()) program.mutable_variables(v)->set_trainable(false);
  }
  return CheckGroups(optimizer, program);
}

// PyTorch's optimizers pass over a parameter that gets no gradient, and so do not decay it.
void FreezeUnused(v1::Program& program) {
  std::set<std::string> used;
  for (const int value : FindDifferentiated(program.graph())) {
    used.insert(program.graph().values(value).variable());
  }
  for (v1::Variable& variable : *program.mutable_variables()) {
    if (!used.contains(variable.name())) variable.set_trainable(false);
  }
}

bool ChecksRangeOf(const v1::Graph& graph, const std::string& feature) {
  return std::ranges::any_of(graph.nodes(), [&](const v1::Node& node) {
    return ops::Is(node, {"gradmesh.check_range"}) &&
           ops::ArgumentOf(node, "feature").text() == feature;
  });
}

std::vector<v1::LayerSummary> Summarize(const v1::ModelSpec& model, const Outputs& outputs) {
  std::vector<v1::LayerSummary> layers;
  const auto add = [&](const std::string& name, const std::string& kind) {
    v1::LayerSummary& layer = layers.emplace_back();
    layer.set_name(name);
    layer.set_kind(kind);
    layer.set_output_shape(FormatShape(outputs.at(name).shape));
  };
  for (const v1::Layer& layer : model.layers()) add(layer.name(), KindName(layer));
  if (model.has_program()) {
    for (const auto& [name, tensor] : outputs) add(name, "output");
  }
  return layers;
}

std::vector<std::string> WarnOfUnusedLayers(const v1::ModelSpec& model, const v1::Graph& graph) {
  const std::vector<bool> needed = NodesNeededFor(graph, TrainingResults(graph));
  std::set<std::string> used;
  std::set<std::string> present;
  for (int n = 0; n < graph.nodes_size(); ++n) {
    (needed[n] ? used : present).insert(graph.nodes(n).scope());
  }
  std::vector<std::string> warnings;
  for (const v1::Layer& layer : model.layers()) {
    if (present.contains(layer.name()) && !used.contains(layer.name())) {
      warnings.push_back(absl::StrCat("layer ", Quoted(layer.name()), " reaches no loss"));
    }
  }
  return warnings;
}

absl::StatusOr<BuiltProgram> BuildToApply(const v1::JobSpec& spec, const v1::Prepared& prepared) {
  BuiltProgram built;
  GM_ASSIGN_OR_RETURN(built.program, ProgramToApply(spec, prepared.program()));
  padding::NoteNewLengths(prepared.data(), *built.program.mutable_graph());
  const v1::Graph& graph = built.program.graph();
  GM_RETURN_IF_ERROR(CheckIds(graph, prepared.data()));
  for (const v1::LossSpec& loss : spec.losses()) {
    if (spec.apply().task() != "evaluate" || !prepared.data().features().contains(loss.label())) {
      continue;
    }
    const Shape output = ShapeOf(graph.values(graph.outputs().at(OutputOf(loss, graph))));
    GM_RETURN_IF_ERROR(CheckLabels(loss, output, prepared.data().features().at(loss.label()),
                                   ChecksRangeOf(graph, loss.label())));
  }
  GM_RETURN_IF_ERROR(CheckWeights(spec.model(), built.program, prepared, built.warnings));
  return built;
}

}  // namespace

absl::StatusOr<BuiltProgram> BuildProgram(const v1::JobSpec& spec, const v1::Prepared& prepared) {
  GM_RETURN_IF_ERROR(
      AtField("model.program", CheckConditions(spec, prepared.program(), prepared.data())));
  if (spec.has_apply()) return BuildToApply(spec, prepared);
  const v1::DataSummary& data = prepared.data();
  v1::Program program = prepared.program();
  GraphBuilder builder(program, data);
  padding::Begin(spec, builder);
  Outputs outputs;
  if (spec.model().has_program()) {
    absl::StatusOr<Outputs> bound = BindExported(spec.data(), program, builder);
    GM_RETURN_IF_ERROR(AtField("model.program", Annotate(spec.model().program(), bound.status())));
    outputs = *std::move(bound);
    padding::NoteModule(spec.data(), builder);
  } else {
    GM_ASSIGN_OR_RETURN(outputs, AddLayers(spec.model(), builder));
  }
  program.set_version(kProgramVersion);
  for (int i = 0; i < spec.losses_size(); ++i) {
    GM_RETURN_IF_ERROR(AtField(ItemPath("losses", i), AddLoss(spec, spec.losses(i), outputs,
                                                              *program.mutable_graph(), builder)));
  }
  GM_RETURN_IF_ERROR(padding::Finish(spec, *program.mutable_graph(), builder));
  GM_RETURN_IF_ERROR(CheckIds(program.graph(), data));
  GM_RETURN_IF_ERROR(CheckPatternCount(spec, program));
  GM_RETURN_IF_ERROR(ApplyGroups(spec.optimizer(), program));
  if (FollowsTorch(spec.optimizer())) FreezeUnused(program);
  std::vector<std::string> warnings = WarnOfUnusedLayers(spec.model(), program.graph());
  warnings.insert(warnings.end(), builder.warnings().begin(), builder.warnings().end());
  GM_RETURN_IF_ERROR(
      AtField("model.weights", CheckWeights(spec.model(), program, prepared, warnings)));
  return BuiltProgram{std::move(program), std::move(warnings), Summarize(spec.model(), outputs)};
}

}  // namespace gradmesh
