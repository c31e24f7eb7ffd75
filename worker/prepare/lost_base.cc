#include "worker/prepare/lost_base.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/trained_model.h"
#include "common/compiler/ir/variable_names.h"
#include "common/job/features.h"
#include "common/job/resolve.h"
#include "common/storage/job_files.h"
#include "common/storage/weight_files.h"

namespace gradmesh::prepare {
namespace {

// A model is gone also if only some of its files are, as when its weights were deleted for space.
absl::StatusOr<bool> HasAllWeights(FileSystem& files, const std::string& path) {
  const absl::StatusOr<WeightFiles> found = FindWeightFiles(files, path);
  if (IsOutage(found.status())) return found.status();
  if (!found.ok()) return false;
  for (const std::string& part : found->parts) {
    GM_ASSIGN_OR_RETURN(const bool exists, files.Exists(part));
    if (!exists) return false;
  }
  return true;
}

// Returns the exported Program from which `program` was built. Building appends the values and
// nodes of the losses, and all else that it does has no effect when it is done again.
v1::Program WithoutLosses(v1::Program program) {
  v1::Graph& graph = *program.mutable_graph();
  graph.clear_objectives();
  int last_value = -1;
  for (const auto& [name, value] : graph.outputs()) last_value = std::max(last_value, value);
  for (const v1::Graph::Update& update : graph.updates()) {
    last_value = std::max({last_value, update.variable(), update.result()});
  }
  for (const int check : graph.checks()) last_value = std::max(last_value, check);
  while (!graph.nodes().empty() &&
         std::ranges::min(graph.nodes().rbegin()->results()) > last_value) {
    graph.mutable_nodes()->RemoveLast();
  }
  for (const v1::Node& node : graph.nodes()) {
    last_value = std::max(last_value, std::ranges::max(node.results()));
  }
  while (graph.values_size() > last_value + 1) graph.mutable_values()->RemoveLast();
  return program;
}

}  // namespace

absl::StatusOr<std::optional<LostBase>> LostBase::Find(FileSystem& files, const v1::Task& task) {
  const v1::JobSpec& spec = task.spec();
  if (task.prepare().checkpoint().empty() || spec.has_apply()) return std::nullopt;
  LostBase base(files, task.prepare().checkpoint());
  absl::StatusOr<v1::CheckpointManifest> manifest =
      checkpoint::ReadManifest(files, base.directory_);
  if (IsOutage(manifest.status())) return manifest.status();
  // The job will not resume from this checkpoint, and so needs all of its files.
  if (!manifest.ok()) return std::nullopt;
  base.manifest_ = *std::move(manifest);

  // A checkpoint keeps only the last part of each path.
  std::set<std::string> former_names;
  for (const NamedPath& named : PathsOf(base.manifest_.job())) {
    former_names.insert(LastPart(named.path));
  }
  for (const NamedPath& named : PathsOf(spec)) {
    if (named.names_rows()) continue;
    const auto& [field, path] = named;
    const bool are_weights = field.starts_with("model.weights");
    GM_ASSIGN_OR_RETURN(const bool exists,
                        are_weights ? HasAllWeights(files, path) : files.Exists(path));
    if (exists) continue;
    if (!former_names.contains(LastPart(path))) return std::nullopt;
    base.lost_paths_.insert(path);
    base.lacks_weights_ |= are_weights;
    base.lacks_program_ |= field == "model.program";
  }
  // A job that resumes may also leave out the weights that it started from.
  base.lacks_weights_ |=
      spec.model().weights().empty() && !base.manifest_.data().weights_digest().empty();
  if (base.lost_paths_.empty() && !base.lacks_weights_) return std::nullopt;
  return base;
}

absl::Status LostBase::RestoreModel(v1::Prepared& prepared) const {
  absl::StatusOr<v1::Program> trained =
      checkpoint::ReadProgramFile(*files_, JoinPath(directory_, job_files::kProgram));
  GM_RETURN_IF_ERROR(Explain(trained.status()));
  for (const v1::Variable& variable : trained->variables()) {
    if (!lacks_weights_ || StoredNamesOf(variable).empty()) continue;
    v1::Variable& weight = *prepared.add_weights();
    weight.set_name(variable.name());
    weight.set_type(v1::FLOAT32);
    *weight.mutable_shape() = variable.shape();
  }
  if (lacks_program_) {
    *prepared.mutable_program() = WithoutLosses(*std::move(trained));
    prepared.set_program_fingerprint(manifest_.program_fingerprint());
  }
  return absl::OkStatus();
}

absl::Status LostBase::RestoreEncoding(data::Request& request) const {
  absl::StatusOr<checkpoint::Encoding> encoding = checkpoint::ReadEncoding(*files_, directory_);
  GM_RETURN_IF_ERROR(Explain(encoding.status()));
  request.model = *std::move(encoding);
  for (auto& [name, feature] : *request.spec.mutable_features()) {
    feature.clear_from_model();
    if (lost_paths_.contains(WordOptions(feature).vocabulary())) ClearVocabularyFile(feature);
  }
  return absl::OkStatus();
}

void LostBase::RestoreSummary(v1::DataSummary& data) const {
  data.set_weights_digest(manifest_.data().weights_digest());
  for (const auto& [name, saved] : manifest_.data().features()) {
    if (!data.features().contains(name)) continue;
    data.mutable_features()->at(name).set_former_vocabulary_size(saved.former_vocabulary_size());
  }
}

absl::Status LostBase::Explain(const absl::Status& status) const {
  if (status.ok() || IsOutage(status)) return status;
  return BadInput("the job's base model is gone, and its checkpoint cannot stand in for it: ",
                  status.message(), "; remove ", directory_, " to resume from an earlier one");
}

}  // namespace gradmesh::prepare
