#ifndef GRADMESH_WORKER_RANK_TRAIN_TRAINER_H_
#define GRADMESH_WORKER_RANK_TRAIN_TRAINER_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "gradmesh/v1/job.pb.h"
#include "worker/rank/eval/metric_accumulator.h"
#include "worker/rank/executor/sharded_model.h"
#include "worker/rank/train/loss_scaler.h"
#include "worker/rank/train/optimizer.h"
#include "worker/rank/train/step_timer.h"

namespace gradmesh::rank {

// What a rank would have all ranks do after a step.
struct ControlFlags {
  bool save = false;
  bool stop = false;
};

struct StepResult {
  double loss;  // Before the update, and without its late penalties.
  ControlFlags control;
  std::optional<double> gradient_norm;  // Of any rank.
};

struct PendingStep {
  // Waits for the device to have taken the step.
  absl::StatusOr<StepResult> Read() const;

  MetricAccumulator metrics;
  // As in StepRecord.
  double learning_rate = 0;
  double loss_scale = 0;
  bool skipped = false;
};

// The state of training on one rank, and its steps. All ranks must make the same calls together.
class Trainer {
 public:
  // `spec`, `context` and `model` must outlive the trainer.
  Trainer(const v1::JobSpec& spec, const RankContext& context, ShardedModel& model);

  // Takes the micro-batches of step `step`, counted from 1. The device may still be at work on it.
  absl::StatusOr<PendingStep> Step(const std::vector<Batch>& batches, int64_t step,
                                   ControlFlags control, StepTimer& timer);
  // Rows of tables may lag some steps behind. This brings them up to date, as shards() and the
  // slots must be before they are read.
  void FlushDeferredSteps() { optimizer_.FlushDeferredSteps(); }
  // Of the last `steps` steps, the first few or all are complete. Returns what their losses lack.
  absl::StatusOr<std::vector<double>> TakeLatePenalties(size_t steps);

  ShardedModel& model() { return model_; }
  const Shards& shards() const { return model_.shards(); }
  const Optimizer& optimizer() const { return optimizer_; }
  // Null unless the job is in mixed_float16.
  v1::LossScale* loss_scale() { return scaler_ ? &scaler_->state() : nullptr; }

 private:
  const RankContext& context_;
  ShardedModel& model_;
  Optimizer optimizer_;
  std::optional<LossScaler> scaler_;
  const uint64_t dropout_key_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_TRAINER_H_
