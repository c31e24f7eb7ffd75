#include "common/checkpoint/resumable.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/files.h"
#include "common/checkpoint/first_version.h"
#include "common/checkpoint/redaction.h"
#include "common/compiler/optimizer/settings.h"
#include "common/job/batch_schedule.h"
#include "common/job/difference.h"
#include "common/job/media.h"
#include "common/job/reflection.h"
#include "common/job/resolve.h"
#include "common/storage/weight_files.h"

namespace gradmesh::checkpoint {
namespace {

void ClearLearningRate(v1::OptimizerSpec& optimizer) {
  optimizer.clear_schedule();
  for (v1::OptimizerSpec& group : *optimizer.mutable_groups()) ClearLearningRate(group);
  const auto* method = optimizer.GetReflection()->GetOneofFieldDescriptor(
      optimizer, v1::OptimizerSpec::descriptor()->real_oneof_decl(0));
  if (method == nullptr) return;
  google::protobuf::Message* options =
      optimizer.GetReflection()->MutableMessage(&optimizer, method);
  options->GetReflection()->ClearField(options,
                                       options->GetDescriptor()->FindFieldByName("learning_rate"));
}

// Returns the parts of a job that resuming must not change. Paths are left out, because files are
// compared by their contents.
v1::JobSpec FixedPartsOf(const v1::JobSpec& spec) {
  v1::JobSpec fixed;
  fixed.set_seed(spec.seed());
  *fixed.mutable_data() = spec.data();
  fixed.mutable_data()->clear_train();
  fixed.mutable_data()->clear_eval();
  fixed.mutable_data()->clear_max_bad_rows();
  for (auto& [name, feature] : *fixed.mutable_data()->mutable_features()) {
    ClearVocabularyFile(feature);
    ClearProcessor(feature);
  }
  *fixed.mutable_model()->mutable_layers() = spec.model().layers();
  *fixed.mutable_losses() = spec.losses();
  for (v1::LossSpec& loss : *fixed.mutable_losses()) loss.clear_metrics();
  *fixed.mutable_optimizer() = spec.optimizer();
  ClearLearningRate(*fixed.mutable_optimizer());
  fixed.mutable_train()->set_precision(spec.train().precision());
  return fixed;
}

using Sources = google::protobuf::RepeatedPtrField<v1::DataSummary::Source>;

absl::Status CheckSameFiles(std::string_view field, const Sources& before, const Sources& now) {
  if (before.size() != now.size()) {
    return BadField(field, "there were ", Counted(before.size(), "file"), ", and now there are ",
                    now.size());
  }
  for (int i = 0; i < now.size(); ++i) {
    if (before[i].digest() == now[i].digest()) continue;
    const std::string name = FileName(before[i].path());
    return BadField(field, now[i].path(), " has other contents than ",
                    name == FileName(now[i].path()) ? "it" : name, " had");
  }
  return absl::OkStatus();
}

// Refuses other initial weights than the run started from, since the checkpoint would silently
// override them. A job may name no weights, or the run's own model; that is also how to resume once
// the initial weights are gone.
absl::Status CheckSameWeights(const v1::CheckpointManifest& saved, const v1::JobRecord& record) {
  const auto is_of_this_run = [&](const std::string& path) {
    const std::string folder = ModelFolderOf(path);
    const auto is_same = [&](const std::string& directory) {
      if (IsUrl(folder)) return JoinPath(folder, "") == JoinPath(directory, "");
      std::error_code error;
      return std::filesystem::equivalent(folder, directory, error);
    };
    return is_same(record.job().directory()) ||
           std::ranges::any_of(record.earlier_directories(), is_same);
  };
  if (std::ranges::all_of(record.job().spec().model().weights(), is_of_this_run)) {
    return absl::OkStatus();
  }
  // A checkpoint of version 1 has no digest, and its weights may have moved.
  const std::string& digest = saved.data().weights_digest();
  if (digest.empty() ? !saved.job().model().weights().empty()
                     : digest == record.train().data().weights_digest()) {
    return absl::OkStatus();
  }
  return BadField("model.weights", "the run did not start from these weights, and its checkpoint ",
                  "would override them; to start from them, make a new run");
}

// Without this check, a rank would take missing optimizer state for damage, and the job would start
// again from step 0.
absl::Status CheckHasOptimizerState(const v1::CheckpointManifest& saved,
                                    const v1::JobRecord& record) {
  std::set<std::string> tensors;
  for (const v1::CheckpointFile& file : saved.files()) {
    for (const v1::CheckpointFile::Piece& piece : file.pieces()) tensors.insert(piece.tensor());
  }
  for (const v1::Variable& variable : record.train().program().variables()) {
    // Version 1 chose a tied variable's group by its first name alone.
    if (!variable.trainable() || variable.aliases().empty()) continue;
    const size_t state_count =
        InitialOptimizerState(OptimizerOf(record.job().spec().optimizer(), variable)).size();
    if (state_count == 0 ||
        tensors.contains(OptimizerStateName(variable.name(), state_count - 1))) {
      continue;
    }
    return BadField("optimizer.groups", Quoted(variable.name()), " was trained in another group ",
                    "than its tied names give it; start a new run from the exported checkpoint");
  }
  return absl::OkStatus();
}

absl::Status Compare(const v1::CheckpointManifest& saved, const v1::JobRecord& record) {
  const v1::JobSpec& spec = record.job().spec();
  const v1::DataSummary& data = record.train().data();
  // Options that came after the checkpoint's release get their defaults.
  const v1::JobSpec before = ResolveJob(WithRootedPaths(saved.job())).value_or(saved.job());
  if (const std::string difference = FirstDifference(FixedPartsOf(before), FixedPartsOf(spec));
      !difference.empty()) {
    return BadInput("the job differs; ", difference);
  }
  if (saved.program_fingerprint() != record.program_fingerprint()) {
    return BadField("model.program",
                    "the run was trained with another Program; use that one, or start a new run");
  }
  GM_RETURN_IF_ERROR(
      CheckSameFiles("data.train", saved.data().train_sources(), data.train_sources()));
  GM_RETURN_IF_ERROR(CheckSameFiles("data.eval", saved.data().eval_sources(), data.eval_sources()));
  if (saved.data().encoding_digest() != data.encoding_digest()) {
    return BadField("data.features", "the vocabularies or statistics differ, as they do when a ",
                    "vocabulary file, a processor or the model in model.weights has changed");
  }
  // A job that has begun to train never reads its weights again.
  if (!record.job().has_plan()) GM_RETURN_IF_ERROR(CheckSameWeights(saved, record));
  GM_RETURN_IF_ERROR(CheckHasOptimizerState(saved, record));
  const v1::Position& position = saved.state().position();
  if (BatchSchedule(spec, data, position).last_step() >= position.step()) return absl::OkStatus();
  return BadField("train",
                  "the checkpoint lies beyond the end of this job; ask for more steps or epochs");
}

}  // namespace

absl::Status CheckResumable(const v1::CheckpointManifest& saved, const v1::JobRecord& record) {
  return Annotate(
      absl::StrCat("cannot resume from the checkpoint of step ", saved.state().position().step()),
      Compare(WithDataAsReadNow(saved, record.job().spec().data(), record.train().data()), record));
}

bool MonitorTheSame(const v1::JobSpec& a, const v1::JobSpec& b) {
  const auto monitored = [](const v1::JobSpec& spec) {
    const v1::EarlyStopping& stopping = spec.train().early_stopping();
    return std::pair(stopping.has_monitor() ? stopping.monitor() : "loss",
                     stopping.mode() == "max");
  };
  return monitored(a) == monitored(b);
}

}  // namespace gradmesh::checkpoint
