#include "client/cli/job/model_changes.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/trained_model.h"
#include "common/compiler/frontend/build.h"
#include "common/job/difference.h"
#include "common/job/features.h"
#include "common/job/reflection.h"
#include "common/storage/job_files.h"

namespace gradmesh::cli {
namespace {

// Clears the options that say how a feature is read from a row. The remaining ones shape
// vocabularies and statistics, which inference always takes from the trained model.
void ClearParsingOptions(v1::Feature& feature) {
  feature.clear_column();
  feature.clear_columns();
  feature.clear_separator();
  if (feature.has_id()) feature.mutable_id()->Clear();
  if (feature.has_category()) feature.mutable_category()->clear_length();
  if (feature.has_sparse()) feature.mutable_sparse()->clear_first_index();
  if (feature.has_mask()) feature.mutable_mask()->Clear();
  if (feature.has_image()) feature.mutable_image()->clear_max_pixels();
  if (feature.has_audio()) feature.mutable_audio()->clear_max_samples();
  if (!feature.has_text()) return;
  v1::Feature::Text& text = *feature.mutable_text();
  text.clear_length();
  text.clear_max_length();
  text.clear_split();
  text.clear_lowercase();
  text.clear_start();
  text.clear_end();
  text.clear_reverse();
}

// Returns the parts of `job` that inference does not read.
v1::JobSpec IgnoredSettings(const v1::JobSpec& job) {
  v1::JobSpec ignored;
  ignored.set_seed(job.seed());
  *ignored.mutable_optimizer() = job.optimizer();
  *ignored.mutable_eval() = job.eval();
  *ignored.mutable_checkpoint() = job.checkpoint();
  if (job.has_profile()) *ignored.mutable_profile() = job.profile();
  ignored.mutable_model()->set_strict(!job.model().has_strict() || job.model().strict());
  *ignored.mutable_model()->mutable_attachments() = job.model().attachments();
  *ignored.mutable_data()->mutable_features() = job.data().features();
  for (auto& [name, feature] : *ignored.mutable_data()->mutable_features()) {
    ClearParsingOptions(feature);
  }
  v1::TrainSpec& train = *ignored.mutable_train() = job.train();
  train.clear_batch_size();
  train.clear_micro_batch_size();
  train.clear_precision();
  train.clear_tf32();
  train.clear_deterministic();
  train.clear_eager();
  const bool predicts = job.apply().task() == "predict";
  v1::ApplySpec& apply = *ignored.mutable_apply() = job.apply();
  apply.clear_generate();
  if (predicts) apply.clear_top();
  if (job.apply().generate()) apply.clear_max_tokens();
  return ignored;
}

// Returns the parts of the first `count` losses that `predict` does not read. It uses a loss only
// to choose the form of an output, such as classes or numbers.
v1::JobSpec IgnoredLossSettings(const v1::JobSpec& job, int count) {
  v1::JobSpec ignored;
  for (int i = 0; i < count; ++i) {
    v1::LossSpec& loss = *ignored.add_losses() = job.losses(i);
    loss.clear_output();
    loss.clear_label();
    loss.clear_loss();
    loss.clear_from_logits();
  }
  return ignored;
}

absl::Status CheckClassWeightsStay(const v1::JobSpec& original, const v1::JobSpec& changed) {
  const auto weights_of = [](const v1::JobSpec& job, int i) {
    v1::JobSpec weights;
    v1::LossSpec& loss = *weights.add_losses();
    if (i >= job.losses_size()) return weights;
    *loss.mutable_class_weight() = job.losses(i).class_weight();
    *loss.mutable_class_weight_by_name() = job.losses(i).class_weight_by_name();
    return weights;
  };
  for (int i = 0; i < changed.losses_size(); ++i) {
    const v1::LossSpec& loss = changed.losses(i);
    if ((loss.class_weight().empty() && loss.class_weight_by_name().empty()) ||
        FirstDifference(weights_of(original, i), weights_of(changed, i)).empty()) {
      continue;
    }
    return BadField(ChildPath(ItemPath("losses", i), "class_weight"),
                    "class weights apply only in training, so this would have no effect");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckChangesTakeEffect(const v1::JobSpec& original, const v1::JobSpec& changed) {
  std::string difference = FirstDifference(IgnoredSettings(original), IgnoredSettings(changed));
  if (difference.empty() && changed.apply().task() == "predict") {
    const int count = std::min(original.losses_size(), changed.losses_size());
    difference =
        FirstDifference(IgnoredLossSettings(original, count), IgnoredLossSettings(changed, count));
  }
  if (difference.empty()) return CheckClassWeightsStay(original, changed);
  return BadInput("--set would have no effect on this command (", difference,
                  "); it can change how rows are read, the losses of an evaluation, ",
                  "train.batch_size, train.precision, the layout and the resources");
}

absl::Status RebuildLosses(const v1::ModelManifest& model, const std::string& scratch,
                           v1::JobSpec& job) {
  FileSystem& files = AnyFileSystem();
  GM_ASSIGN_OR_RETURN(const v1::Program trained,
                      checkpoint::ReadProgramFile(files, job.model().program()));
  for (const std::string& name : FeatureNames(job.data())) {
    if (model.data().features().contains(name)) continue;
    return BadInput(job.model().weights(0), " does not describe the feature ", Quoted(name));
  }
  const auto& layers = model.job().model().layers();
  for (v1::LossSpec& loss : *job.mutable_losses()) {
    if (!loss.has_output() && !layers.empty()) loss.set_output(layers.rbegin()->name());
    loss.clear_class_weight();
    loss.clear_class_weight_by_name();
  }

  v1::JobSpec training = model.job();
  *training.mutable_losses() = job.losses();
  *training.mutable_model()->mutable_weights() = job.model().weights();
  v1::Prepared prepared;
  *prepared.mutable_data() = model.data();
  *prepared.mutable_weights() = trained.variables();
  if (layers.empty()) *prepared.mutable_program() = trained;
  GM_ASSIGN_OR_RETURN(const BuiltProgram built, BuildProgram(training, prepared));
  job.mutable_model()->set_program(JoinPath(scratch, job_files::kProgram));
  return WriteFile(files, job.model().program(), built.program.SerializeAsString());
}

}  // namespace gradmesh::cli
