#include "common/base/random.h"
#include "common/base/status.h"
#include "common/checkpoint/model_files.h"
#include "common/storage/weight_files.h"
#include "worker/data/prepare.h"
#include "worker/rank/tasks.h"
#include "worker/rank/variables/weights_file.h"

namespace gradmesh::rank {
namespace {

constexpr int64_t kLargestProgram = 16'000'000;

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
    if (const std::optional<at::ScalarType> type = LoadedType(saved.entry)) {
      weight.set_type(at::isFloatingType(*type) ? v1::FLOAT32 : v1::INT64);
    }
    weight.mutable_shape()->Assign(saved.entry.shape.begin(), saved.entry.shape.end());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::Prepared> Prepare(FileSystem& files, const v1::Task& task) {
  const v1::ModelSpec& model = task.spec().model();
  v1::Prepared prepared;
  if (model.has_program()) {
    GM_RETURN_IF_ERROR(AtField("model.program", ReadProgram(files, model.program(), prepared)));
  }
  GM_RETURN_IF_ERROR(AtField("model.weights", ListWeights(files, model, prepared)));
  GM_RETURN_IF_ERROR(
      AtField("model.attachments", AsBadInput(checkpoint::ReadAttachments(files, model)).status()));
  GM_ASSIGN_OR_RETURN(*prepared.mutable_data(),
                      data::Prepare(files, task.spec().data(), task.prepare().cache_directory()));
  return prepared;
}

}  // namespace gradmesh::rank
