#include "worker/prepare/weights.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/frontend/build.h"
#include "common/compiler/frontend/weight_checks.h"
#include "common/compiler/ir/variable_names.h"
#include "common/storage/weight_files.h"
#include "worker/data/rekeying.h"

namespace gradmesh::prepare {
namespace {

// Refuses an entry of `model.weights` that no variable would start from. An export's own weights
// hold every variable, and so would hide that pretrained ones beside them go unused.
absl::Status CheckEachIsUsed(FileSystem& files, const v1::ModelSpec& model,
                             const v1::Program& program, const OtherNames& other_names) {
  TensorShapes supplied;
  for (const std::string& path : model.weights()) {
    GM_ASSIGN_OR_RETURN(const SavedTensors tensors, ListSavedTensors(files, {path}, other_names));
    TensorShapes offered;
    for (const auto& [name, saved] : tensors) offered[name] = saved.entry.shape;
    GM_RETURN_IF_ERROR(Annotate(path, CheckBodyIsLoaded(program, offered, supplied)));
    const auto is_new = [&](const auto& tensor) {
      return other_names.contains(tensor.first) && !supplied.contains(tensor.first);
    };
    // Pretrained weights before an export's own may leave those nothing to add.
    const bool is_own = path.ends_with(kInMemorySuffix) ||
                        path == JoinPath(ParentOf(model.program()), "weights.safetensors");
    if (!is_own && std::ranges::none_of(offered, is_new)) {
      return BadInput("no variable would start from ", path,
                      ", since a variable is loaded from the first entry of model.weights that has "
                      "it; put it first, or remove it");
    }
    supplied.merge(offered);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ScannedWeights> ListWeights(FileSystem& files, const v1::JobSpec& spec,
                                           v1::Prepared& prepared) {
  const v1::ModelSpec& model = spec.model();
  const v1::Program& program = prepared.program();
  const OtherNames other_names = OtherNamesIn(program);
  GM_ASSIGN_OR_RETURN(
      SavedTensors tensors,
      ListSavedTensors(files, {model.weights().begin(), model.weights().end()}, other_names));
  for (const auto& [name, saved] : tensors) {
    v1::Variable& weight = *prepared.add_weights();
    weight.set_name(name);
    if (safetensors::IsLoadableFloat(saved.entry.type)) weight.set_type(v1::FLOAT32);
    if (safetensors::IsLoadableInteger(saved.entry.type)) weight.set_type(v1::INT64);
    weight.mutable_shape()->Assign(saved.entry.shape.begin(), saved.entry.shape.end());
  }
  // A Program of version 1 has no `load_names`, and its checkpoints must resume with the weights
  // that they had.
  if (!spec.has_apply() && model.weights_size() > 1 && program.version() > 1) {
    GM_RETURN_IF_ERROR(CheckEachIsUsed(files, model, program, other_names));
  }
  return ScanWeights(files, model, std::move(tensors));
}

absl::Status FitWeights(FileSystem& files, v1::JobSpec spec, const ScannedWeights& weights,
                        bool loads_weights, v1::Prepared& prepared) {
  v1::Program program = prepared.program();
  if (!spec.model().has_program()) {
    spec.mutable_model()->clear_weights();
    v1::Prepared unweighted;
    *unweighted.mutable_data() = prepared.data();
    absl::StatusOr<BuiltProgram> built = BuildProgram(spec, unweighted);
    if (!built.ok()) return absl::OkStatus();
    program = std::move(built->program);
  }
  if (loads_weights) GM_RETURN_IF_ERROR(CheckFinite(weights, program, spec.model().has_program()));
  GM_ASSIGN_OR_RETURN(const auto rekeyings,
                      data::FindRekeyings(files, spec, prepared.data(), program, weights.tensors));
  for (const v1::Variable& variable : program.variables()) {
    const auto rekeying = rekeyings.find(variable.name());
    if (rekeying == rekeyings.end()) continue;
    v1::Variable& weight = *std::ranges::find(*prepared.mutable_weights(), rekeying->second.tensor,
                                              &v1::Variable::name);
    for (const auto& [axis, source] : rekeying->second.axes) {
      auto& features = *prepared.mutable_data()->mutable_features();
      if (features.contains(source.feature)) {
        features.at(source.feature).set_former_vocabulary_size(weight.shape(axis));
      }
      if (!rekeying->second.negates) weight.set_shape(axis, variable.shape(axis));
    }
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::prepare
