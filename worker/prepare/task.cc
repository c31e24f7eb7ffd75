#include "worker/prepare/task.h"

#include "common/base/status.h"
#include "common/checkpoint/model_config.h"
#include "common/checkpoint/model_files.h"
#include "common/checkpoint/saved_inputs.h"
#include "common/checkpoint/trained_model.h"
#include "common/checkpoint/verified_uploads.h"
#include "common/compiler/frontend/apply.h"
#include "common/compiler/frontend/exported.h"
#include "common/compiler/frontend/ignored_labels.h"
#include "common/job/features.h"
#include "common/job/upload_pack.h"
#include "common/storage/weight_files.h"
#include "common/system/process/host.h"
#include "worker/data/prepare.h"
#include "worker/prepare/lost_base.h"
#include "worker/prepare/program_fingerprint.h"
#include "worker/prepare/weights.h"

namespace gradmesh::prepare {
namespace {

constexpr int64_t kLargestProgram = 16'000'000;
// More threads would only wait for their turn to write.
constexpr int kMostThreads = 8;

absl::Status ReadProgram(FileSystem& files, const std::string& path, v1::Prepared& prepared) {
  std::string bytes;
  GM_ASSIGN_OR_RETURN(*prepared.mutable_program(),
                      checkpoint::ReadProgramFile(files, path, kLargestProgram, &bytes));
  prepared.set_program_fingerprint(FingerprintOfProgram(bytes));
  return absl::OkStatus();
}

// Reads the vocabularies and statistics of the first trained model among the weights.
absl::Status ReadEarlierModel(FileSystem& files, const v1::JobSpec& spec, data::Request& request) {
  for (const std::string& path : spec.model().weights()) {
    GM_ASSIGN_OR_RETURN(const std::string folder,
                        spec.has_apply() ? path : TrainedFolderOf(files, path));
    if (folder.empty()) continue;
    GM_ASSIGN_OR_RETURN(request.model, checkpoint::ReadEncoding(files, folder));
    break;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Prepared> Prepare(FileSystem& view, const v1::Task& task,
                                     std::function<void(const v1::ReadProgress&)> report) {
  const v1::JobSpec& spec = task.spec();
  const v1::ModelSpec& model = spec.model();
  const auto verified = checkpoint::VerifyingUploads(view, task.access());
  GM_ASSIGN_OR_RETURN(const auto unpacked, WithPackedFiles(*verified, task.access()));
  const auto with_saved =
      checkpoint::WithSavedInputs(*unpacked, model, task.prepare().checkpoint());
  FileSystem& files = *with_saved;

  v1::Prepared prepared;
  GM_ASSIGN_OR_RETURN(const std::optional<LostBase> lost, LostBase::Find(files, task));
  if (lost) GM_RETURN_IF_ERROR(lost->RestoreModel(prepared));
  if (model.has_program() && !(lost && lost->lacks_program())) {
    GM_RETURN_IF_ERROR(AtField("model.program", ReadProgram(files, model.program(), prepared)));
  }
  const bool lacks_weights = lost && lost->lacks_weights();
  const absl::StatusOr<ScannedWeights> weights =
      lacks_weights ? ScannedWeights() : ListWeights(files, spec, prepared);
  GM_RETURN_IF_ERROR(AtField("model.weights", weights.status()));
  const auto attachments = AsBadInput(checkpoint::ReadAttachments(files, model));
  GM_RETURN_IF_ERROR(AtField("model.attachments", attachments.status()));

  data::Request request = {
      .spec = WithTypesOfInputs(spec.data(), prepared.program()),
      .features = FeatureNames(spec.data()),
      .is_inference = spec.has_apply(),
      .predicts = spec.apply().task() == "predict",
      .threads =
          std::min(spec.resources().has_threads() ? spec.resources().threads() : UsableCores(),
                   kMostThreads),
      .scratch = task.local_cache(),
      .report = std::move(report)};
  GM_RETURN_IF_ERROR(lost ? lost->RestoreEncoding(request)
                          : AtField("model.weights", ReadEarlierModel(files, spec, request)));
  PadLabelsWithIgnored(spec, prepared.program().graph(), request.spec);
  if (spec.has_apply()) {
    GM_ASSIGN_OR_RETURN(const v1::Program program, ProgramToApply(spec, prepared.program()));
    request.features = FeaturesToApply(spec, program.graph());
    const bool is_exported = !request.model || request.model->manifest.job().model().has_program();
    GM_RETURN_IF_ERROR(
        AtField("model.weights", CheckFinite(*weights, prepared.program(), is_exported)));
  }
  const bool is_applied = request.model && spec.has_apply();
  GM_ASSIGN_OR_RETURN(
      request.uses,
      data::FindFeatureUses(spec, is_applied ? request.model->manifest.job().model() : model,
                            prepared, checkpoint::ClassNamesInConfig(*attachments)));
  GM_ASSIGN_OR_RETURN(*prepared.mutable_data(), data::Prepare(files, request, task.prepare()));
  if (lacks_weights) {
    lost->RestoreSummary(*prepared.mutable_data());
  } else if (!model.weights().empty() && !spec.has_apply()) {
    const bool loads_weights = task.prepare().checkpoint().empty();
    GM_RETURN_IF_ERROR(
        AtField("model.weights", FitWeights(files, spec, *weights, loads_weights, prepared)));
    prepared.mutable_data()->set_weights_digest(weights->digest);
  }
  return prepared;
}

}  // namespace gradmesh::prepare
