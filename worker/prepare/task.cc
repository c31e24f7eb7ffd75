#include "worker/prepare/task.h"

#include "common/base/random.h"
#include "common/base/status.h"
#include "common/checkpoint/model_files.h"
#include "common/job/features.h"
#include "common/process/host.h"
#include "common/program/apply.h"
#include "common/storage/weight_files.h"
#include "worker/data/prepare.h"

namespace gradmesh::prepare {
namespace {

constexpr int64_t kLargestProgram = 16'000'000;
// More would only wait for their turn to write.
constexpr int kMostThreads = 8;

absl::Status ReadProgram(FileSystem& files, const std::string& path, v1::Prepared& prepared) {
  GM_ASSIGN_OR_RETURN(const std::string bytes, AsBadInput(ReadFile(files, path, kLargestProgram)));
  prepared.set_program_fingerprint(DeriveKey(0, bytes));
  if (prepared.mutable_program()->ParseFromString(bytes)) return absl::OkStatus();
  return BadInput(path, ": this is not a Program; gradmesh.export_torch writes one");
}

absl::Status ListWeights(FileSystem& files, const v1::ModelSpec& model, v1::Prepared& prepared) {
  GM_ASSIGN_OR_RETURN(const auto tensors,
                      ListSavedTensors(files, {model.weights().begin(), model.weights().end()}));
  for (const auto& [name, saved] : tensors) {
    v1::Variable& weight = *prepared.add_weights();
    weight.set_name(name);
    if (safetensors::IsLoadableFloat(saved.entry.type)) weight.set_type(v1::FLOAT32);
    if (safetensors::IsLoadableInteger(saved.entry.type)) weight.set_type(v1::INT64);
    weight.mutable_shape()->Assign(saved.entry.shape.begin(), saved.entry.shape.end());
  }
  return absl::OkStatus();
}

// The first trained model among the weights counts.
absl::Status ReadEarlierModel(FileSystem& files, const v1::JobSpec& spec, data::Request& request) {
  for (const std::string& path : spec.model().weights()) {
    const std::string folder = spec.has_apply() ? path : TrainedFolderOf(files, path);
    if (folder.empty()) continue;
    GM_ASSIGN_OR_RETURN(request.model, checkpoint::ReadEncoding(files, folder));
    break;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Prepared> Prepare(FileSystem& files, const v1::Task& task,
                                     std::function<void(const v1::Reading&)> report) {
  const v1::ModelSpec& model = task.spec().model();
  v1::Prepared prepared;
  if (model.has_program()) {
    GM_RETURN_IF_ERROR(AtField("model.program", ReadProgram(files, model.program(), prepared)));
  }
  GM_RETURN_IF_ERROR(AtField("model.weights", ListWeights(files, model, prepared)));
  GM_RETURN_IF_ERROR(
      AtField("model.attachments", AsBadInput(checkpoint::ReadAttachments(files, model)).status()));

  const v1::JobSpec& spec = task.spec();
  data::Request request = {
      .spec = spec.data(),
      .features = FeatureNames(spec.data()),
      .is_bound = spec.has_apply(),
      .threads =
          std::min(spec.resources().has_threads() ? spec.resources().threads() : UsableCores(),
                   kMostThreads),
      .report = std::move(report)};
  GM_RETURN_IF_ERROR(AtField("model.weights", ReadEarlierModel(files, spec, request)));
  if (spec.has_apply()) {
    GM_ASSIGN_OR_RETURN(const v1::Program program, ProgramToApply(spec, prepared.program()));
    request.features = FeaturesToApply(spec, program.graph());
  }
  GM_ASSIGN_OR_RETURN(*prepared.mutable_data(),
                      data::Prepare(files, std::move(request), task.prepare()));
  return prepared;
}

}  // namespace gradmesh::prepare
