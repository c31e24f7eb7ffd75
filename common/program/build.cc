#include "common/program/build.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/reflection.h"
#include "common/job/resolve.h"
#include "common/optimizer/settings.h"
#include "common/program/analysis.h"
#include "common/program/apply.h"
#include "common/program/data_checks.h"
#include "common/program/exported.h"
#include "common/program/layer_list.h"
#include "common/program/objective.h"
#include "common/program/operators.h"
#include "common/program/variable_names.h"
#include "re2/re2.h"

namespace gradmesh {
namespace {

using Outputs = std::map<std::string, Term>;

// The value that a loss's `mask` names, if it has one.
absl::StatusOr<std::optional<Term>> MaskOf(const v1::LossSpec& loss, const Outputs& outputs,
                                           bool is_exported, GraphBuilder& builder) {
  const std::string name = loss.has_mask() ? loss.mask() : loss.output() + "_mask";
  if (is_exported && outputs.contains(name)) return outputs.at(name);
  if (!loss.has_mask()) return std::nullopt;
  if (builder.HasFeature(name)) return builder.Feature(name);
  return BadInput("the mask ", Quoted(name), " is neither a feature nor an output of a Program");
}

absl::Status AddLoss(v1::LossSpec loss, const std::string& prefix, const Outputs& outputs,
                     bool is_exported, v1::Graph& graph, GraphBuilder& builder) {
  if (!loss.has_output() && !OnlyOutput(graph).empty()) loss.set_output(OnlyOutput(graph));
  if (!outputs.contains(loss.output())) {
    std::vector<std::string> names;
    for (const auto& [name, term] : outputs) names.push_back(name);
    return BadInput(loss.has_output() ? "the model has no output named " + Quoted(loss.output())
                                      : "give the \"output\" that this loss is for",
                    "; ", Suggest(loss.output(), names));
  }
  const Term& output = outputs.at(loss.output());
  // What has been made of all rows runs on one rank, and so is right as it is.
  if (!loss.has_loss() && !output.has_rows && FindRowMixing(graph, {{output.id}}) == nullptr) {
    return BadInput("the output ", Quoted(loss.output()), " with shape ", FormatShape(output.shape),
                    " must have a loss for each row or token");
  }
  builder.SetScope(loss.output());
  GM_ASSIGN_OR_RETURN(const std::optional<Term> mask, MaskOf(loss, outputs, is_exported, builder));
  GM_ASSIGN_OR_RETURN(v1::Objective objective, AddObjective(loss, output, mask, builder));
  objective.set_prefix(prefix);
  *graph.add_objectives() = std::move(objective);
  (*graph.mutable_outputs())[loss.output()] = output.id;
  return absl::OkStatus();
}

absl::Status CheckWeights(const v1::ModelSpec& model, const v1::Program& program,
                          const v1::Prepared& prepared, std::vector<std::string>& warnings) {
  std::map<std::string, const v1::Variable*> saved;
  std::vector<std::string> saved_names;
  for (const v1::Variable& weight : prepared.weights()) {
    saved[weight.name()] = &weight;
    saved_names.push_back(weight.name());
  }
  const std::string files = absl::StrJoin(model.weights(), ", ");
  std::vector<std::string> missing;
  for (const v1::Variable& variable : program.variables()) {
    const std::vector<std::string> names = StoredNamesOf(variable);
    if (names.empty()) continue;
    const std::string name = Quoted(variable.name());
    const auto found =
        std::ranges::find_if(names, [&](const std::string& each) { return saved.contains(each); });
    if (found != names.end()) {
      const v1::DataType type = saved[*found]->type();
      if (type == v1::DATA_TYPE_UNSPECIFIED || (IsFloat(variable.type()) && !IsFloat(type))) {
        return BadInput(files, ": ", name, " is quantised, or of a type that is not supported; ",
                        "save it as float32, float16 or bfloat16");
      }
      if (std::ranges::equal(saved[*found]->shape(), variable.shape())) continue;
      return BadInput(files, ": ", name, " has the shape ", FormatShape(saved[*found]->shape()),
                      ", but the model needs ", FormatShape(variable.shape()));
    }
    if (model.weights().empty()) {
      if (variable.has_fill()) continue;
      return BadInput("the variable ", name, " has no initializer, so the model needs weights");
    }
    if (model.strict() || !variable.has_fill()) {
      return BadInput(files, ": the variable ", name, " is missing; ",
                      Suggest(variable.name(), saved_names),
                      variable.has_fill() ? ". To initialise it, set model.strict to false" : "");
    }
    missing.push_back(name);
  }
  if (!missing.empty()) {
    warnings.push_back("initialised, because the weights lack them: " +
                       absl::StrJoin(missing, ", "));
  }
  return absl::OkStatus();
}

absl::Status ApplyGroups(const v1::OptimizerSpec& optimizer, v1::Program& program) {
  std::vector<std::string> names;
  for (v1::Variable& variable : *program.mutable_variables()) {
    names.push_back(variable.name());
    const v1::OptimizerSpec own = OptimizerOf(optimizer, variable.name());
    if (own.has_trainable() && !own.trainable()) variable.set_trainable(false);
  }
  for (int i = 0; i < optimizer.groups_size(); ++i) {
    const RE2 regex(optimizer.groups(i).match());
    if (std::ranges::any_of(names,
                            [&](const std::string& name) { return RE2::FullMatch(name, regex); })) {
      continue;
    }
    return BadField(ChildPath(ItemPath("optimizer.groups", i), "match"), Quoted(regex.pattern()),
                    " matches no variable's whole name; ", Suggest(regex.pattern(), names));
  }
  return absl::OkStatus();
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

void WarnOfPadding(const v1::Graph& graph, const v1::DataSummary& data, GraphBuilder& builder) {
  std::set<uint64_t> masked = {0};
  for (const v1::Node& node : graph.nodes()) {
    if (node.op() != "aten.ne.Scalar") continue;
    const v1::Value& compared = graph.values(node.arguments(0).value());
    if (compared.has_feature()) masked.insert(data.features().at(compared.feature()).lengths_key());
  }
  for (const v1::Value& value : graph.values()) {
    if (value.has_feature() &&
        !masked.contains(data.features().at(value.feature()).lengths_key())) {
      builder.Warn(absl::StrCat("the rows of ", Quoted(value.feature()),
                                " vary in length, and nothing masks their padding; see mask_zero"));
    }
  }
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
    for (const auto& [name, term] : outputs) add(name, "output");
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
  const v1::Graph& graph = built.program.graph();
  GM_RETURN_IF_ERROR(CheckIds(graph, prepared.data()));
  for (const v1::LossSpec& loss : spec.losses()) {
    if (spec.apply().task() != "evaluate" || !prepared.data().features().contains(loss.label())) {
      continue;
    }
    const Shape output = ShapeOf(graph.values(graph.outputs().at(OutputOf(loss, graph))));
    GM_RETURN_IF_ERROR(CheckLabels(loss, output, prepared.data().features().at(loss.label())));
  }
  GM_RETURN_IF_ERROR(CheckWeights(spec.model(), built.program, prepared, built.warnings));
  return built;
}

}  // namespace

absl::StatusOr<BuiltProgram> BuildProgram(const v1::JobSpec& spec, const v1::Prepared& prepared) {
  if (spec.has_apply()) return BuildToApply(spec, prepared);
  const v1::DataSummary& data = prepared.data();
  v1::Program program = prepared.program();
  GraphBuilder builder(program, data);
  Outputs outputs;
  if (spec.model().has_program()) {
    absl::StatusOr<Outputs> bound = BindExported(spec.data(), program, builder);
    GM_RETURN_IF_ERROR(AtField("model.program", Annotate(spec.model().program(), bound.status())));
    outputs = *std::move(bound);
  } else {
    program.set_version(kProgramVersion);
    GM_ASSIGN_OR_RETURN(outputs, AddLayers(spec.model(), builder));
  }
  for (int i = 0; i < spec.losses_size(); ++i) {
    GM_RETURN_IF_ERROR(
        AtField(ItemPath("losses", i),
                AddLoss(spec.losses(i), MetricPrefix(spec, spec.losses(i)), outputs,
                        spec.model().has_program(), *program.mutable_graph(), builder)));
  }
  GM_RETURN_IF_ERROR(CheckIds(program.graph(), data));
  GM_RETURN_IF_ERROR(ApplyGroups(spec.optimizer(), program));
  if (FollowsTorch(spec.optimizer())) FreezeUnused(program);
  if (!spec.model().has_program()) WarnOfPadding(program.graph(), data, builder);
  std::vector<std::string> warnings = WarnOfUnusedLayers(spec.model(), program.graph());
  warnings.insert(warnings.end(), builder.warnings().begin(), builder.warnings().end());
  GM_RETURN_IF_ERROR(
      AtField("model.weights", CheckWeights(spec.model(), program, prepared, warnings)));
  return BuiltProgram{std::move(program), std::move(warnings), Summarize(spec.model(), outputs)};
}

}  // namespace gradmesh
