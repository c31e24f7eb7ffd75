#ifndef GRADMESH_WORKER_RANK_TRAINING_TRAINER_H_
#define GRADMESH_WORKER_RANK_TRAINING_TRAINER_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "gradmesh/v1/task.pb.h"
#include "worker/rank/feed/batch_reader.h"
#include "worker/rank/training/loss_scaler.h"
#include "worker/rank/training/model.h"
#include "worker/rank/training/optimizer.h"
#include "worker/rank/training/scores.h"
#include "worker/rank/training/time_sheet.h"

namespace gradmesh::rank {

// What a rank would have all ranks do after a step.
struct Wishes {
  bool save = false;
  bool stop = false;
};

struct StepResult {
  double loss;  // Before the update.
  Wishes wishes;
  std::optional<double> gradient_norm;  // Of any rank.
};

struct PendingStep {
  // Waits for the device to have taken the step.
  absl::StatusOr<StepResult> Read() const;

  int64_t step;
  Scores scores;
  // As in StepRecord.
  double learning_rate = 0;
  double loss_scale = 0;
  bool skipped = false;
};

// The state of training on one rank, and its steps. All ranks must make the same calls together. A
// loss or metric that is not finite is an error, unless its step is skipped.
class Trainer {
 public:
  // Loads or initialises the weights, unless the task has a checkpoint for them.
  static absl::StatusOr<std::unique_ptr<Trainer>> Create(FileSystem& files, const v1::Task& task,
                                                         const Site& site);

  // Takes the micro-batches of step `step`, counted from 1. The device may still be at work on it.
  absl::StatusOr<PendingStep> Step(const std::vector<Batch>& batches, int64_t step, Wishes wishes,
                                   TimeSheet& time);
  // `note` is told how many rows are done.
  absl::StatusOr<v1::EvalRecord> Evaluate(
      const BatchReader& reader, int64_t step,
      absl::FunctionRef<void(int64_t)> note = [](int64_t) {});

  Model& model() { return *model_; }
  const Shards& shards() const { return model_->shards(); }
  const Optimizer& optimizer() const { return optimizer_; }
  // Null unless the job is in mixed_float16.
  v1::LossScale* loss_scale() { return scaler_ ? &scaler_->state() : nullptr; }

 private:
  Trainer(const v1::JobSpec& spec, const Site& site, std::unique_ptr<Model> model);

  const Site& site_;
  const std::unique_ptr<Model> model_;
  Optimizer optimizer_;
  std::optional<LossScaler> scaler_;
  const uint64_t dropout_key_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAINING_TRAINER_H_
