#include "worker/rank/training/trainer.h"

#include <cmath>

#include "common/base/status.h"
#include "worker/rank/feed/prefetcher.h"
#include "worker/rank/variables/weights_file.h"

namespace gradmesh::rank {
namespace {

absl::Status CheckFinite(const v1::EvalRecord& scores, std::string_view when, int64_t step) {
  for (const v1::EvalRecord::Entry& entry : scores.metrics()) {
    if (std::isfinite(entry.value())) continue;
    return absl::OutOfRangeError(absl::StrCat("the ", entry.name(), " is not finite ", when,
                                              " step ", step,
                                              "; lower the learning rate, or scale the inputs"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<double> PendingLoss::Read() const {
  GM_ASSIGN_OR_RETURN(const v1::EvalRecord result, scores.Read());
  GM_RETURN_IF_ERROR(CheckFinite(result, "at", step));
  return result.metrics(0).value();
}

Trainer::Trainer(const v1::JobSpec& spec, const Site& site, std::unique_ptr<Model> model)
    : site_(site),
      model_(std::move(model)),
      optimizer_(spec.optimizer(), site, model_->shards()),
      dropout_key_(DeriveKey(spec.seed(), "dropout")) {}

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(FileSystem& files, const v1::Task& task,
                                                         const Site& site) {
  GM_ASSIGN_OR_RETURN(auto model, Model::Create(task.train().program(), site));
  GM_RETURN_IF_ERROR(
      LoadOrInitialize(files, task.spec().model().weights(), task.spec().seed(), model->shards()));
  return std::unique_ptr<Trainer>(new Trainer(task.spec(), site, std::move(model)));
}

absl::StatusOr<PendingLoss> Trainer::Step(const std::vector<Batch>& batches, int64_t step) {
  GM_ASSIGN_OR_RETURN(const Divisors divisors, Divisors::Find(*model_, site_, batches));
  Scores scores(model_->graph(), site_, /*training=*/true);
  for (const Batch& batch : batches) {
    GM_ASSIGN_OR_RETURN(Tape tape, model_->Forward(batch, RandomBits(dropout_key_, step)));
    scores.Add(tape);
    Gradients gradients = divisors.LossGradients(batch, tape);
    GM_RETURN_IF_ERROR(model_->Backward(std::move(tape), std::move(gradients),
                                        /*ends_step=*/&batch == &batches.back()));
  }
  GM_ASSIGN_OR_RETURN(const at::Tensor penalty, optimizer_.Step(step));
  GM_RETURN_IF_ERROR(scores.Finish(penalty));
  return PendingLoss{step, std::move(scores)};
}

absl::StatusOr<v1::EvalRecord> Trainer::Evaluate(const BatchReader& reader, int64_t step) {
  Scores scores(model_->graph(), site_, /*training=*/false);
  Prefetcher<std::vector<Batch>> batches({0, reader.batches_per_epoch()}, /*depth=*/1,
                                         [&](int64_t number) { return reader.Read(number); });
  for (int64_t number = 0; number < reader.batches_per_epoch(); ++number) {
    for (const Batch& batch : batches.Next()) {
      GM_ASSIGN_OR_RETURN(const Tape tape, model_->Evaluate(batch));
      scores.Add(tape);
    }
  }
  GM_RETURN_IF_ERROR(scores.Finish(optimizer_.Penalty()));
  GM_ASSIGN_OR_RETURN(v1::EvalRecord record, scores.Read());
  GM_RETURN_IF_ERROR(CheckFinite(record, "in the evaluation after", step));
  record.set_step(step);
  return record;
}

}  // namespace gradmesh::rank
