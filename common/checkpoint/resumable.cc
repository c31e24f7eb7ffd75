#include "common/checkpoint/resumable.h"

#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/course.h"
#include "common/job/reflection.h"
#include "common/job/resolve.h"
#include "google/protobuf/util/message_differencer.h"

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

// The parts of a job that must stay as they are. Files count by their contents, not their paths.
v1::JobSpec MathsOf(const v1::JobSpec& spec) {
  v1::JobSpec maths;
  maths.set_seed(spec.seed());
  *maths.mutable_data() = spec.data();
  maths.mutable_data()->clear_train();
  maths.mutable_data()->clear_eval();
  maths.mutable_data()->clear_max_bad_rows();
  for (auto& [name, feature] : *maths.mutable_data()->mutable_features()) {
    ClearVocabularyFile(feature);
  }
  *maths.mutable_model()->mutable_layers() = spec.model().layers();
  *maths.mutable_losses() = spec.losses();
  for (v1::LossSpec& loss : *maths.mutable_losses()) loss.clear_metrics();
  *maths.mutable_optimizer() = spec.optimizer();
  ClearLearningRate(*maths.mutable_optimizer());
  maths.mutable_train()->set_precision(spec.train().precision());
  return maths;
}

// Such as "modified: seed: 1 -> 2"; empty if there is none.
std::string FirstDifference(const v1::JobSpec& before, const v1::JobSpec& now) {
  std::string report;
  {
    google::protobuf::util::MessageDifferencer differencer;
    differencer.ReportDifferencesToString(&report);
    if (differencer.Compare(MathsOf(before), MathsOf(now))) return "";
  }
  return report.substr(0, std::min<size_t>(report.find('\n'), 300));
}

using Sources = google::protobuf::RepeatedPtrField<v1::DataSummary::Source>;

absl::Status CheckSameFiles(std::string_view field, const Sources& before, const Sources& now) {
  if (before.size() != now.size()) {
    return BadField(field, "there were ", Counted(before.size(), "file"), ", and now there are ",
                    now.size());
  }
  for (int i = 0; i < now.size(); ++i) {
    if (before[i].digest() == now[i].digest()) continue;
    return BadField(field, now[i].path(), " has other contents than ",
                    before[i].path() == now[i].path() ? "it" : before[i].path(), " had");
  }
  return absl::OkStatus();
}

absl::Status Compare(const v1::CheckpointManifest& saved, const v1::JobSpec& spec,
                     const v1::DataSummary& data, uint64_t program_fingerprint) {
  // Options that came after the checkpoint's release get their defaults.
  const v1::JobSpec before = ResolveJob(saved.job()).value_or(saved.job());
  if (const std::string difference = FirstDifference(before, spec); !difference.empty()) {
    return BadInput("the job differs; ", difference);
  }
  if (saved.program_fingerprint() != program_fingerprint) {
    return BadField("model.program", "this is another Program");
  }
  GM_RETURN_IF_ERROR(
      CheckSameFiles("data.train", saved.data().train_sources(), data.train_sources()));
  GM_RETURN_IF_ERROR(CheckSameFiles("data.eval", saved.data().eval_sources(), data.eval_sources()));
  if (saved.data().encoding_digest() != data.encoding_digest()) {
    return BadField("data.features", "the vocabularies or statistics differ, as they do when a ",
                    "vocabulary file or the model in model.weights has changed");
  }
  const v1::Position& position = saved.state().position();
  if (Course(spec, data, position).last_step() >= position.step()) return absl::OkStatus();
  return BadField("train", "it lies beyond the end of this job; ask for more steps or epochs");
}

}  // namespace

absl::Status CheckResumable(const v1::CheckpointManifest& saved, const v1::JobSpec& spec,
                            const v1::DataSummary& data, uint64_t program_fingerprint) {
  return Annotate(
      absl::StrCat("cannot resume from the checkpoint of step ", saved.state().position().step()),
      Compare(saved, spec, data, program_fingerprint));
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
