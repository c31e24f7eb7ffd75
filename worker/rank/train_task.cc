#include <sys/resource.h>

#include <chrono>
#include <cmath>

#include "absl/log/absl_log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/length.h"
#include "common/job/reflection.h"
#include "common/storage/job_files.h"
#include "gradmesh/v1/model.pb.h"
#include "worker/rank/feed/batch_reader.h"
#include "worker/rank/feed/prefetcher.h"
#include "worker/rank/tasks.h"
#include "worker/rank/training/model.h"
#include "worker/rank/training/optimizer.h"
#include "worker/rank/training/scores.h"
#include "worker/rank/variables/weights_file.h"

namespace gradmesh::rank {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kBatchesAhead = 8;

absl::Status CheckFinite(const v1::EvalRecord& scores, std::string_view when, int64_t step) {
  for (const v1::EvalRecord::Entry& entry : scores.metrics()) {
    if (std::isfinite(entry.value())) continue;
    return absl::OutOfRangeError(absl::StrCat("the ", entry.name(), " is not finite ", when,
                                              " step ", step,
                                              "; lower the learning rate, or scale the inputs"));
  }
  return absl::OkStatus();
}

class Trainer {
 public:
  Trainer(FileSystem& files, const v1::Task& task, const Site& site, Model& model,
          const std::function<void(const v1::Record&)>& report)
      : files_(files),
        task_(task),
        spec_(task.spec()),
        graph_(task.train().program().graph()),
        site_(site),
        model_(model),
        optimizer_(spec_.optimizer(), site, model.shards()),
        report_(report) {}

  absl::Status Run() {
    GM_ASSIGN_OR_RETURN(const BatchReader train,
                        BatchReader::Open(files_, task_, data::kTrain, site_));
    GM_ASSIGN_OR_RETURN(const BatchReader eval,
                        BatchReader::Open(files_, task_, data::kEval, site_));
    const int64_t steps = TotalSteps(spec_, task_.train().data());
    const int64_t eval_interval =
        spec_.eval().has_every_steps() ? spec_.eval().every_steps() : train.batches_per_epoch();

    Prefetcher<Batch> batches({0, steps}, kBatchesAhead,
                              [&](int64_t number) { return train.Read(number); });
    Clock::time_point last_end = Clock::now();
    for (int64_t step = 1; step <= steps; ++step) {
      const Batch batch = batches.Next();
      GM_ASSIGN_OR_RETURN(const double loss, Step(batch, step));
      const Clock::time_point end = Clock::now();
      v1::Record record;
      record.mutable_step()->set_step(step);
      record.mutable_step()->set_epoch(CeilDiv(step, train.batches_per_epoch()));
      record.mutable_step()->set_loss(loss);
      record.mutable_step()->set_rows(batch.global_rows);
      record.mutable_step()->set_seconds(
          std::chrono::duration<double>(end - std::exchange(last_end, end)).count());
      report_(record);
      if (eval.batches_per_epoch() > 0 && (step % eval_interval == 0 || step == steps)) {
        GM_RETURN_IF_ERROR(Evaluate(eval, step));
      }
    }
    return absl::OkStatus();
  }

  v1::RankSummary Summary() const {
    v1::RankSummary summary;
    summary.set_rank(site_.rank());
    summary.set_rows(rows_);
    summary.set_bytes_sent(bytes_sent_);
    rusage usage = {};
    getrusage(RUSAGE_SELF, &usage);
    summary.set_peak_memory_bytes(usage.ru_maxrss * 1024);
    for (const auto& shard : model_.shards()) {
      v1::RankSummary::Shard& entry = *summary.add_shards();
      entry.set_variable(shard->variable().name());
      entry.mutable_offset()->Assign(shard->box().offset.begin(), shard->box().offset.end());
      entry.mutable_shape()->Assign(shard->values().sizes().begin(), shard->values().sizes().end());
    }
    return summary;
  }

 private:
  absl::StatusOr<double> Step(const Batch& batch, int64_t step) {
    const int64_t sent_before = site_.world().traffic().bytes_sent;
    GM_ASSIGN_OR_RETURN(Tape tape, model_.Forward({.batch = batch,
                                                   .training = true,
                                                   .random_key = RandomBits(dropout_key_, step)}));
    Scores scores(graph_, site_, /*with_metrics=*/false);
    scores.Add(tape);
    Gradients gradients = LossGradients(graph_, batch, tape);
    GM_RETURN_IF_ERROR(model_.Backward(std::move(tape), std::move(gradients)));
    GM_ASSIGN_OR_RETURN(const at::Tensor penalty, optimizer_.Step(step));
    GM_ASSIGN_OR_RETURN(const v1::EvalRecord result, scores.Finish(penalty));
    GM_RETURN_IF_ERROR(CheckFinite(result, "at", step));
    rows_ += batch.share.size();
    bytes_sent_ += site_.world().traffic().bytes_sent - sent_before;
    return result.metrics(0).value();
  }

  absl::Status Evaluate(const BatchReader& reader, int64_t step) {
    Scores scores(graph_, site_, /*with_metrics=*/true);
    for (int64_t number = 0; number < reader.batches_per_epoch(); ++number) {
      const Batch batch = reader.Read(number);
      GM_ASSIGN_OR_RETURN(const Tape tape, model_.Forward({batch}));
      scores.Add(tape);
    }
    v1::Record record;
    GM_ASSIGN_OR_RETURN(*record.mutable_eval(), scores.Finish(optimizer_.Penalty()));
    GM_RETURN_IF_ERROR(CheckFinite(record.eval(), "in the evaluation after", step));
    record.mutable_eval()->set_step(step);
    report_(record);
    return absl::OkStatus();
  }

  FileSystem& files_;
  const v1::Task& task_;
  const v1::JobSpec& spec_;
  const v1::Graph& graph_;
  const Site& site_;
  Model& model_;
  Optimizer optimizer_;
  const std::function<void(const v1::Record&)>& report_;
  const uint64_t dropout_key_ = DeriveKey(spec_.seed(), "dropout");
  int64_t rows_ = 0;
  int64_t bytes_sent_ = 0;
};

// All of a model but its weights.
absl::Status SaveDescription(FileSystem& files, const v1::Task& task) {
  const auto write = [&](std::string_view name, std::string_view contents) {
    return WriteFile(files, JoinPath(task.directory(), name), contents);
  };
  v1::ModelManifest manifest;
  manifest.set_version(kModelVersion);
  *manifest.mutable_job() = task.spec();
  *manifest.mutable_data() = task.train().data();
  manifest.mutable_data()->clear_directory();
  GM_RETURN_IF_ERROR(write(job_files::kModelManifest, ToJson(manifest)));
  GM_RETURN_IF_ERROR(write(job_files::kProgram, task.train().program().SerializeAsString()));
  GM_ASSIGN_OR_RETURN(
      const std::string vocabularies,
      ReadFile(files, JoinPath(task.train().data().directory(), job_files::kVocabularies),
               INT64_MAX));
  return write(job_files::kVocabularies, vocabularies);
}

}  // namespace

absl::StatusOr<v1::RankSummary> Train(FileSystem& files, const v1::Task& task,
                                      comm::Communicator& world,
                                      const std::function<void(const v1::Record&)>& report) {
  const v1::Plan& plan = task.train().plan();
  GM_ASSIGN_OR_RETURN(const Site site, Site::Join(plan, Device::Cpu(plan.threads()), world));
  GM_ASSIGN_OR_RETURN(const auto model, Model::Create(task.train().program(), site));
  GM_RETURN_IF_ERROR(
      LoadOrInitialize(files, task.spec().model().weights(), task.spec().seed(), model->shards()));
  for (const auto& shard : model->shards()) {
    ABSL_LOG(INFO) << "holding " << FormatShape(shard->box().shape) << " of "
                   << Quoted(shard->variable().name()) << " "
                   << FormatShape(shard->variable().shape());
  }

  // First, because the cache that it reads may be cleared during a long run.
  if (site.rank() == 0) GM_RETURN_IF_ERROR(SaveDescription(files, task));
  Trainer trainer(files, task, site, *model, report);
  GM_RETURN_IF_ERROR(trainer.Run());
  GM_RETURN_IF_ERROR(
      SaveWeights(files, JoinPath(task.directory(), job_files::kWeights), site, model->shards()));

  return trainer.Summary();
}

}  // namespace gradmesh::rank
