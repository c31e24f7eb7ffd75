#include "worker/prepare/weights.h"

#include <algorithm>
#include <set>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/compiler/frontend/build.h"
#include "common/compiler/frontend/weight_checks.h"
#include "common/compiler/ir/variable_names.h"
#include "common/storage/weight_files.h"
#include "worker/data/hash.h"
#include "worker/data/rekeying.h"

namespace gradmesh::prepare {
namespace {

constexpr int64_t kDigestBlockBytes = 1 << 20;
// The Python client gives this suffix to the values of a model in memory. A script may draw those
// anew each time, so only the file's name counts, in which the client identifies a pretrained base.
constexpr std::string_view kInMemorySuffix = ".in-memory.safetensors";

int64_t SavedBytes(const safetensors::Entry& entry) {
  return Box::Whole(entry.shape).elements() * safetensors::ElementBytes(entry.type);
}

// The digest depends on the tensors alone, so the weights may move or be sharded otherwise.
absl::StatusOr<std::string> DigestOf(FileSystem& files, SavedTensors tensors) {
  std::set<std::string> in_memory;
  for (const auto& [name, saved] : tensors) {
    if (saved.path.ends_with(kInMemorySuffix)) in_memory.emplace(FileName(saved.path));
  }
  std::erase_if(tensors,
                [](const auto& each) { return each.second.path.ends_with(kInMemorySuffix); });
  data::Fingerprint fingerprint;
  for (const std::string& name : in_memory) fingerprint.AddPart(name);
  std::string block;
  for (const auto& [name, saved] : tensors) {
    fingerprint.AddPart(absl::StrCat(name, " ", saved.entry.type, FormatShape(saved.entry.shape)));
    GM_ASSIGN_OR_RETURN(const auto file, files.Open(saved.path));
    for (int64_t at = 0, size = SavedBytes(saved.entry); at < size; at += kDigestBlockBytes) {
      block.resize(std::min(kDigestBlockBytes, size - at));
      GM_RETURN_IF_ERROR(file->ReadAt(saved.entry.offset + at, block).status());
      fingerprint.Add(block);
    }
  }
  return fingerprint.Finish();
}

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

absl::StatusOr<std::string> ListWeights(FileSystem& files, const v1::JobSpec& spec,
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
  if (spec.has_apply() || model.weights().empty()) return "";
  // A Program of version 1 has no `load_names`, and its checkpoints must resume with the weights
  // that they had.
  if (model.weights_size() > 1 && program.version() > 1) {
    GM_RETURN_IF_ERROR(CheckEachIsUsed(files, model, program, other_names));
  }
  return DigestOf(files, std::move(tensors));
}

absl::Status NoteRekeyings(FileSystem& files, v1::JobSpec spec, v1::Prepared& prepared) {
  GM_ASSIGN_OR_RETURN(
      const SavedTensors tensors,
      ListSavedTensors(files, {spec.model().weights().begin(), spec.model().weights().end()},
                       OtherNamesIn(prepared.program())));
  v1::Program program = prepared.program();
  if (!spec.model().has_program()) {
    spec.mutable_model()->clear_weights();
    v1::Prepared unweighted;
    *unweighted.mutable_data() = prepared.data();
    absl::StatusOr<BuiltProgram> built = BuildProgram(spec, unweighted);
    if (!built.ok()) return absl::OkStatus();
    program = std::move(built->program);
  }
  GM_ASSIGN_OR_RETURN(const auto rekeyings,
                      data::FindRekeyings(files, spec, prepared.data(), program, tensors));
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
