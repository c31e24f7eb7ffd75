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

// A rank's requests to save a checkpoint or to stop. They ride in the loss's all-reduce, so that
// all ranks act on them at the same step.
struct ControlFlags {
  bool save = false;
  bool stop = false;
};

struct StepResult {
  // The loss is that before the update, and lacks the step's late penalties.
  double loss;
  // A flag is set if any rank has set it.
  ControlFlags control;
  std::optional<double> gradient_norm;  // Only some steps measure it.
};

// A step that has been launched, and that the device may still be working on.
struct PendingStep {
  // Waits until the device has finished the step.
  absl::StatusOr<StepResult> Read() const;

  MetricAccumulator metrics;
  // These fields mean the same as in v1::StepRecord.
  double learning_rate = 0;
  double loss_scale = 0;
  bool skipped = false;
  // This counts the arithmetic of this rank; see FlopsPerElement.
  double flops = 0;
};

// Runs training steps on one rank: forward, backward, loss scaling and the optimizer's update. All
// ranks must make the same calls together. TrainingLoop decides when to step, evaluate and save.
class Trainer {
 public:
  // `spec`, `context` and `model` must outlive the trainer.
  Trainer(const v1::JobSpec& spec, const RankContext& context, ShardedModel& model);

  // Launches step `step`, counted from 1, accumulating gradients over its micro-batches.
  absl::StatusOr<PendingStep> Step(const std::vector<Batch>& batches, int64_t step,
                                   ControlFlags control, StepTimer& timer);
  // Rows of embedding tables may lag some steps behind. This brings them up to date, which must
  // happen before the weights or the optimizer state are read.
  void FlushDeferredSteps() { optimizer_.FlushDeferredSteps(); }
  // Returns the late penalties, summed over the ranks, that the losses of the last `steps` steps
  // lack. The result covers only the oldest of those steps if some rows have not yet taken the
  // newer ones.
  absl::StatusOr<std::vector<double>> TakeLatePenalties(size_t steps);

  ShardedModel& model() { return model_; }
  const Shards& shards() const { return model_.shards(); }
  const Optimizer& optimizer() const { return optimizer_; }
  // Returns null unless the job is in mixed_float16.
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
