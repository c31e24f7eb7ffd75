#include "common/compiler/frontend/apply.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/ir/analysis.h"
#include "common/compiler/ir/shape.h"
#include "common/compiler/ir/verify.h"
#include "common/job/features.h"

namespace gradmesh {
namespace {

bool Predicts(const v1::JobSpec& spec) { return spec.apply().task() == "predict"; }

std::set<std::string> FeaturesNeededFor(const v1::Graph& graph, const RequestedValues& wanted) {
  std::vector<int> values = wanted.values;
  const std::vector<bool> needed = NodesNeededFor(graph, wanted);
  for (int n = 0; n < graph.nodes_size(); ++n) {
    if (needed[n]) std::ranges::copy(InputsOf(graph.nodes(n)), std::back_inserter(values));
  }
  std::set<std::string> features;
  for (const int value : values) {
    if (graph.values(value).has_feature()) features.insert(graph.values(value).feature());
  }
  return features;
}

absl::Status CheckTrainedWith(const v1::JobSpec& spec, const v1::Graph& graph) {
  const auto is_known = [&](const v1::Value& value) {
    return !value.has_feature() || spec.data().features().contains(value.feature());
  };
  const auto has_output = [&](const v1::LossSpec& loss) {
    return graph.outputs().contains(OutputOf(loss, graph));
  };
  if (graph.objectives_size() >= spec.losses_size() &&
      std::ranges::all_of(graph.values(), is_known) &&
      std::ranges::all_of(spec.losses(), has_output)) {
    return absl::OkStatus();
  }
  return BadInput("this Program was not trained with these features and losses");
}

// Drops the module's checks of features that the objectives do not need, since the data for a
// prediction may lack those, as it lacks labels.
void DropChecksOfOtherFeatures(v1::Graph& graph) {
  const auto checks = std::exchange(*graph.mutable_checks(), {});
  const std::set<std::string> needed = FeaturesNeededFor(graph, EvaluationResults(graph));
  for (const int check : checks) {
    if (std::ranges::includes(needed, FeaturesNeededFor(graph, {{check}, /*in_training=*/false}))) {
      graph.add_checks(check);
    }
  }
}

absl::Status SetPredictions(const v1::JobSpec& spec, v1::Graph& graph) {
  graph.clear_objectives();
  for (const std::string& name : PredictedOutputs(spec, graph)) {
    v1::Objective& objective = *graph.add_objectives();
    objective.set_losses(graph.outputs().at(name));
    objective.set_prediction(objective.losses());
  }
  if (!graph.objectives().empty()) return absl::OkStatus();
  return BadInput("the model has no output with the rows first, and so nothing to predict");
}

}  // namespace

std::string OnlyOutput(const v1::Graph& graph) {
  for (const auto& [name, value] : graph.outputs()) {
    if (graph.outputs().size() == 1 + graph.outputs().count(name + "_mask")) return name;
  }
  return "";
}

std::string OutputOf(const v1::LossSpec& loss, const v1::Graph& graph) {
  return loss.has_output() ? loss.output() : OnlyOutput(graph);
}

std::set<std::string> FeaturesOfOutputs(const v1::Graph& graph) {
  RequestedValues outputs;
  for (const auto& [name, value] : graph.outputs()) outputs.values.push_back(value);
  return FeaturesNeededFor(graph, outputs);
}

std::vector<std::string> PredictedOutputs(const v1::JobSpec& spec, const v1::Graph& graph) {
  if (spec.apply().generate()) return {FindDecoder(spec, graph).value_or(Decoder()).output};
  std::set<std::string> names;
  for (const auto& [name, value] : graph.outputs()) {
    const Shape shape = ShapeOf(graph.values(value));
    if (!shape.empty() && shape[0] == Dim::Rows()) names.insert(name);
  }
  std::set<std::string> others = names;
  for (const v1::LossSpec& loss : spec.losses()) {
    const std::string mask = loss.has_mask() ? loss.mask() : OutputOf(loss, graph) + "_mask";
    for (std::set<std::string>* each : {&names, &others}) {
      if (std::ranges::count(spec.losses(), mask, &v1::LossSpec::output) == 0) each->erase(mask);
    }
    if (!loss.has_label()) others.erase(OutputOf(loss, graph));
  }
  if (!others.empty()) names = others;
  return {names.begin(), names.end()};
}

absl::StatusOr<Decoder> FindDecoder(const v1::JobSpec& spec, const v1::Graph& graph) {
  const auto& features = spec.data().features();
  for (int i = 0; i < spec.losses_size(); ++i) {
    const v1::LossSpec& loss = spec.losses(i);
    if (!loss.loss().has_sparse_categorical_crossentropy()) continue;
    Decoder decoder = {i, OutputOf(loss, graph), loss.label()};
    const std::set<std::string> inputs =
        FeaturesNeededFor(graph, {{graph.outputs().at(decoder.output)}, /*in_training=*/false});
    bool reads_copy = false;
    for (const std::string& name : FeatureNames(spec.data())) {
      if (SourceOf(features.at(name)) != decoder.text) continue;
      decoder.derived.push_back(name);
      reads_copy |= features.at(name).has_shifted() && inputs.contains(name);
    }
    const v1::Feature::Text& text = features.at(decoder.text).text();
    if (!reads_copy || !text.end() || inputs.contains(decoder.text)) continue;
    if (!WordOptions(features.at(VocabularyOwner(spec.data(), decoder.text))).has_buckets()) {
      return decoder;
    }
    return BadInput("the words of ", Quoted(decoder.text), " are hashed, so none can be generated");
  }
  return BadInput("to generate, a model needs a sparse_categorical_crossentropy whose label is a ",
                  "text feature with \"end\", of which it reads only a shifted copy");
}

absl::StatusOr<v1::Program> ProgramToApply(const v1::JobSpec& spec, v1::Program trained) {
  v1::Graph& graph = *trained.mutable_graph();
  absl::Status status = VerifyProgram(trained);
  if (status.ok()) status = CheckTrainedWith(spec, graph);
  GM_RETURN_IF_ERROR(Annotate(spec.model().program(), status));
  graph.clear_updates();
  for (v1::Variable& variable : *trained.mutable_variables()) {
    // A variable with a penalty stays marked as trainable, since only such penalties count in the
    // loss that an evaluation reports.
    const bool has_penalty = !Predicts(spec) && (variable.l1() != 0 || variable.l2() != 0);
    variable.set_trainable(variable.trainable() && has_penalty);
  }
  if (spec.apply().generate()) {
    GM_ASSIGN_OR_RETURN(const Decoder decoder, FindDecoder(spec, graph));
    // The objectives of activity regularizers come before those of the job's losses.
    v1::Objective& objective =
        *graph.mutable_objectives(graph.objectives_size() - spec.losses_size() + decoder.loss);
    if (!objective.has_prediction()) objective.set_prediction(graph.outputs().at(decoder.output));
  }
  if (Predicts(spec)) GM_RETURN_IF_ERROR(SetPredictions(spec, graph));
  DropChecksOfOtherFeatures(graph);
  return trained;
}

std::vector<std::string> FeaturesToApply(const v1::JobSpec& spec, const v1::Graph& graph) {
  std::set<std::string> names = FeaturesNeededFor(graph, EvaluationResults(graph));
  if (Predicts(spec) && spec.apply().generate()) {
    const Decoder decoder = FindDecoder(spec, graph).value_or(Decoder());
    for (const std::string& name : decoder.derived) names.erase(name);
  }
  for (const std::string& name : std::set(names)) {
    const std::string source = SourceOf(spec.data().features().at(name));
    if (!source.empty()) names.insert(source);
  }
  return {names.begin(), names.end()};
}

}  // namespace gradmesh
