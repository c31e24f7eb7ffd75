#include "worker/rank/train/trainer.h"

#include <cmath>

#include "common/base/status.h"
#include "common/compiler/passes/mixed_precision.h"
#include "common/job/resolve.h"
#include "worker/rank/executor/batch_passes.h"
#include "worker/rank/train/loss_divisors.h"

namespace gradmesh::rank {
namespace {

// In the all-reduce, a request to save adds 1 and a request to stop adds this constant, which
// exceeds any number of saves.
constexpr int64_t kStopFlagWeight = kMostRanks + 1;

// The gradient norm costs a pass over all gradients, so not every step reports it.
constexpr int64_t kStepsBetweenNorms = 10;

void ApplyStateUpdate(const StateUpdate& update) {
  const at::Tensor& values = update.shard->values();
  const at::Tensor newest = InArray(update.newest, update.shard->box());
  if (update.momentum == 0) {
    values.copy_(newest);
  } else {
    values.lerp_(newest, 1 - update.momentum);
  }
}

}  // namespace

absl::StatusOr<StepResult> PendingStep::Read() const {
  GM_ASSIGN_OR_RETURN(const v1::EvalRecord result, metrics.Read());
  const std::span extra_sums = metrics.extra_sums();
  const auto flag_sum = static_cast<int64_t>(extra_sums[0]);
  StepResult read = {
      result.metrics(0).value(),
      {.save = flag_sum % kStopFlagWeight != 0, .stop = flag_sum >= kStopFlagWeight}};
  if (extra_sums.size() > 1) read.gradient_norm = std::sqrt(extra_sums[1]);
  return read;
}

Trainer::Trainer(const v1::JobSpec& spec, const RankContext& context, ShardedModel& model)
    : context_(context),
      model_(model),
      optimizer_(spec, context, model_.shards()),
      dropout_key_(DeriveKey(spec.seed(), "dropout")) {
  if (ComputeType(spec.train()) == v1::FLOAT16) scaler_.emplace(spec.train().loss_scale(), context);
}

absl::StatusOr<PendingStep> Trainer::Step(const std::vector<Batch>& batches, int64_t step,
                                          ControlFlags control, StepTimer& timer) {
  timer.Begin(StepTimer::kCompute);
  const uint64_t key = RandomBits(dropout_key_, step);
  GM_ASSIGN_OR_RETURN(const LossDivisors divisors,
                      LossDivisors::Find(model_, context_, batches, key));
  PendingStep pending = {MetricAccumulator(model_.training().graph(), context_, /*training=*/true)};
  if (scaler_) pending.loss_scale = scaler_->state().scale();
  std::vector<StateUpdate> updates;
  const auto visit = [&](Tape& tape) {
    // The updates of buffers and batch statistics are the same for all micro-batches.
    updates = std::move(tape.pass.updates);
    pending.flops += tape.pass.flops;
    return pending.metrics.Add(tape);
  };
  GM_RETURN_IF_ERROR(
      TrainOnBatch(model_, batches, key, divisors.Seeder(scaler_ ? pending.loss_scale : 1), visit));
  timer.Begin(StepTimer::kUpdate);
  GM_ASSIGN_OR_RETURN(const std::vector<Gradient> gradients, optimizer_.TakeGradients());
  if (scaler_) {
    GM_ASSIGN_OR_RETURN(const bool are_finite, scaler_->Unscale(gradients, step));
    pending.skipped = !are_finite;
  }
  const int64_t update = step - (scaler_ ? scaler_->state().skipped_steps() : 0);
  pending.learning_rate = optimizer_.LearningRate(update + (pending.skipped ? 1 : 0));
  std::vector extra_sums = {
      context_.device()
          .Empty({}, at::kDouble)
          .fill_((control.save ? 1 : 0) + (control.stop ? kStopFlagWeight : 0))};
  if (step % kStepsBetweenNorms == 1 && !pending.skipped) {
    extra_sums.push_back(optimizer_.SumOfSquares(gradients));
  }
  at::Tensor penalty;
  if (pending.skipped) {
    penalty = optimizer_.Skip();
  } else {
    GM_ASSIGN_OR_RETURN(penalty, optimizer_.Apply(gradients, update));
    for (const StateUpdate& each : updates) ApplyStateUpdate(each);
  }
  GM_RETURN_IF_ERROR(pending.metrics.Finish(penalty, extra_sums));
  timer.Begin(StepTimer::kCompute);
  return pending;
}

absl::StatusOr<std::vector<double>> Trainer::TakeLatePenalties(size_t steps) {
  if (!optimizer_.has_late_penalties()) return std::vector<double>(steps);
  std::vector<double> penalties = optimizer_.TakeLatePenalties();
  GM_RETURN_IF_ERROR(context_.host_world().AllReduce({}, penalties.data(), std::ssize(penalties),
                                                     comm::Type::kFloat64, comm::Reduction::kSum));
  return penalties;
}

}  // namespace gradmesh::rank
