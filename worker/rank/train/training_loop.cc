#include "worker/rank/train/training_loop.h"

#include <cmath>

#include "absl/log/absl_log.h"
#include "common/base/status.h"
#include "common/compiler/passes/mixed_precision.h"
#include "worker/comm/nccl_log.h"
#include "worker/rank/device/host_memory.h"
#include "worker/rank/eval/evaluate.h"
#include "worker/rank/feed/prefetcher.h"
#include "worker/rank/train/profiler.h"
#include "worker/rank/train/training_state.h"

namespace gradmesh::rank {
namespace {

// A loss is read this many steps late, so that a GPU has work queued while the host waits for it.
constexpr size_t kStepsAheadOfGpu = 2;

}  // namespace

TrainingLoop::TrainingLoop(const Dependencies& deps)
    : deps_(deps),
      spec_(deps.task.spec()),
      stopping_(spec_.train(), deps.trainer.shards(), state_),
      peak_flops_(deps.context.device().PeakFlops(ToScalarType(ComputeType(spec_.train())))) {}

absl::Status TrainingLoop::Run(FileSystem& files) {
  const v1::Task::Train& train = deps_.task.train();
  if (!train.checkpoint().empty()) {
    GM_RETURN_IF_ERROR(
        RestoreTrainingState(files, deps_.task, deps_.context, deps_.trainer, stopping_, state_));
    if (v1::LossScale* scale = deps_.trainer.loss_scale()) *scale = state_.loss_scale();
  }
  state_.set_records(train.first_record());
  const int64_t first_step = step();
  ABSL_LOG(INFO) << "starting after step " << first_step;
  GM_RETURN_IF_ERROR(Train(files, BatchSchedule(spec_, train.data(), state_.position())));
  return deps_.summary.was_stopped() ? absl::OkStatus() : Finish(step() > first_step);
}

absl::Status TrainingLoop::Train(FileSystem& files, const BatchSchedule& schedule) {
  const v1::CheckpointSpec& checkpoints = spec_.checkpoint();
  Prefetcher<std::vector<Batch>> batches(
      {step(), schedule.last_step()}, kBatchesAhead, [&](int64_t before) {
        const v1::Position position = schedule.After(before);
        return deps_.train.Read(position.epochs(), position.rows());
      });
  const auto is_over = [&] { return step() >= schedule.last_step() || stopping_.ShouldStop(); };
  GM_RETURN_IF_ERROR(deps_.checkpointer.Begin(StateOf(deps_.trainer, stopping_)));
  deps_.reporter.SetPhase(v1::RankStatus::TRAINING, step());
  Profiler profiler(files, deps_.task, deps_.context, deps_.reporter,
                    {step(), schedule.last_step()});
  ReleaseIdleMemory();
  last_end_ = Clock::now();
  timer_ = {};
  while (!is_over() && !deps_.summary.was_stopped()) {
    timer_.Begin(StepTimer::kData);
    GM_RETURN_IF_ERROR(profiler.BeforeStep(step() + 1));
    GM_RETURN_IF_ERROR(Step(batches.Next(), schedule.After(step() + 1)));
    GM_ASSIGN_OR_RETURN(const bool has_postponed_save, deps_.checkpointer.Poll());
    agreed_.save |= has_postponed_save;
    agreed_.save |= checkpoints.enabled() && checkpoints.has_every_steps() &&
                    step() % checkpoints.every_steps() == 0;
    GM_RETURN_IF_ERROR(ReadSteps(deps_.context.device().gpu() ? kStepsAheadOfGpu : 0));
    GM_RETURN_IF_ERROR(ReportCompleteSteps());
    ReportActivity();
    deps_.reporter.SetPhase(v1::RankStatus::TRAINING, step());
    if (!agreed_.save && !agreed_.stop && !IsEvaluationDue() && !is_over()) continue;

    GM_RETURN_IF_ERROR(ReadSteps(0));
    timer_.Begin(StepTimer::kUpdate);
    deps_.trainer.FlushDeferredSteps();
    GM_RETURN_IF_ERROR(ReportCompleteSteps());
    if (IsEvaluationDue()) {
      GM_ASSIGN_OR_RETURN(const v1::EvalRecord evaluation, Evaluate());
      agreed_.save |=
          RecordEvaluation(evaluation) && checkpoints.enabled() && checkpoints.on_best();
    }
    if (is_over()) break;
    if (agreed_.save || agreed_.stop) {
      deps_.reporter.SetPhase(v1::RankStatus::SAVING, step());
      timer_.Begin(StepTimer::kCheckpoint);
      GM_RETURN_IF_ERROR(agreed_.stop || stop_awaits_checkpoint_
                             ? TryToStop()
                             : deps_.checkpointer.Start(state_, StateOf(deps_.trainer, stopping_)));
      agreed_ = {};
      has_sent_flags_ = false;
    }
    deps_.reporter.SetPhase(v1::RankStatus::TRAINING, step());
  }
  ReleaseIdleMemory();
  return profiler.Finish();
}

absl::Status TrainingLoop::Step(const std::vector<Batch>& batches, const v1::Position& after) {
  v1::RankSummary& summary = deps_.summary;
  const int64_t sent_before = deps_.context.bytes_sent();
  GM_ASSIGN_OR_RETURN(PendingStep pending,
                      deps_.trainer.Step(batches, after.step(), OwnControlFlags(), timer_));
  summary.set_bytes_sent(summary.bytes_sent() + deps_.context.bytes_sent() - sent_before);
  for (const Batch& batch : batches) summary.set_rows(summary.rows() + batch.share.size());

  v1::Record record;
  record.mutable_step()->set_step(after.step());
  record.mutable_step()->set_epoch(state_.position().epochs() + 1);
  record.mutable_step()->set_rows(batches[0].global_rows);
  record.mutable_step()->set_tokens(batches[0].global_tokens);
  record.mutable_step()->set_seconds_at_peak(pending.flops / peak_flops_);
  record.mutable_step()->set_learning_rate(pending.learning_rate);
  const double saving = timer_.seconds(StepTimer::kCheckpoint);
  record.mutable_step()->set_checkpoint_seconds(
      saving - std::exchange(reported_checkpoint_seconds_, saving));
  record.mutable_step()->set_loss_scale(pending.loss_scale);
  record.mutable_step()->set_skipped(pending.skipped);
  if (const v1::LossScale* scale = deps_.trainer.loss_scale()) {
    *state_.mutable_loss_scale() = *scale;
  }
  unread_.emplace_back(std::move(record), std::move(pending));
  *state_.mutable_position() = after;
  state_.clear_score();
  return absl::OkStatus();
}

ControlFlags TrainingLoop::OwnControlFlags() {
  if (has_sent_flags_) return {};
  const v1::Guidance guidance = deps_.reporter.guidance();
  ControlFlags control = {.stop = guidance.stop() && !stop_awaits_checkpoint_};
  // Only rank 0 acts on requests and on the timer. Other ranks would do so at slightly different
  // steps, and cause a second checkpoint.
  if (deps_.context.rank() == 0) {
    control.save |= std::exchange(requests_seen_, guidance.checkpoint_requests()) !=
                    guidance.checkpoint_requests();
    control.save |= deps_.checkpointer.IsDue();
  }
  has_sent_flags_ = control.save || control.stop;
  return control;
}

absl::Status TrainingLoop::ReadSteps(size_t all_but) {
  for (; unread_.size() > all_but; unread_.pop_front()) {
    auto& [record, pending] = unread_.front();
    GM_ASSIGN_OR_RETURN(const StepResult result, pending.Read());
    agreed_ = {agreed_.save || result.control.save, agreed_.stop || result.control.stop};
    const Clock::time_point end = Clock::now();
    record.mutable_step()->set_loss(result.loss);
    if (result.gradient_norm) record.mutable_step()->set_gradient_norm(*result.gradient_norm);
    record.mutable_step()->set_seconds(
        std::chrono::duration<double>(end - std::exchange(last_end_, end)).count());
    // An earlier step may yet turn out to be the first that has diverged.
    if (!std::isfinite(result.loss)) deps_.trainer.FlushDeferredSteps();
    incomplete_.push_back(std::move(record));
  }
  return absl::OkStatus();
}

absl::Status TrainingLoop::ReportCompleteSteps() {
  GM_ASSIGN_OR_RETURN(const std::vector<double> penalties,
                      deps_.trainer.TakeLatePenalties(incomplete_.size()));
  for (const double penalty : penalties) {
    v1::StepRecord& step = *incomplete_.front().mutable_step();
    step.set_loss(step.loss() + penalty);
    if (!step.skipped()) GM_RETURN_IF_ERROR(CheckFinite("loss", step.loss(), "at", step.step()));
    Report(incomplete_.front());
    incomplete_.pop_front();
  }
  return absl::OkStatus();
}

void TrainingLoop::ReportActivity() {
  // Asking a GPU's driver or reading NCCL's log takes too long for every step.
  constexpr int kStepsBetweenPolls = 100;
  if (const Gpu* gpu = deps_.context.device().gpu();
      gpu && activity_.steps() % kStepsBetweenPolls == 0) {
    activity_.set_device_memory_bytes(gpu->memory().tensors);
    const std::vector<std::string> transports = comm::NcclLog::Get().Transports();
    activity_.mutable_nccl_transports()->Assign(transports.begin(), transports.end());
  }
  activity_.set_steps(activity_.steps() + 1);
  activity_.set_bytes_sent(deps_.summary.bytes_sent());
  timer_.Fill(activity_);
  deps_.reporter.Report(activity_);
}

bool TrainingLoop::IsEvaluationDue() const {
  if (deps_.eval.rows() == 0) return false;
  return spec_.eval().has_every_steps() ? step() % spec_.eval().every_steps() == 0
                                        : state_.position().rows() == 0;
}

absl::StatusOr<v1::EvalRecord> TrainingLoop::Evaluate() {
  deps_.reporter.SetPhase(v1::RankStatus::EVALUATING, step());
  timer_.Begin(StepTimer::kEvaluation);
  deps_.trainer.FlushDeferredSteps();
  ReleaseIdleMemory();
  GM_ASSIGN_OR_RETURN(v1::EvalRecord evaluation,
                      EvaluateModel(deps_.trainer.model(), deps_.context, deps_.eval, step()));
  ReleaseIdleMemory();
  state_.set_score(stopping_.ScoreOf(evaluation));
  return evaluation;
}

bool TrainingLoop::RecordEvaluation(const v1::EvalRecord& evaluation) {
  v1::Record record;
  *record.mutable_eval() = evaluation;
  Report(record);
  // An improvement below `min_delta` does not count for early stopping, but is worth a checkpoint.
  const double score = stopping_.ScoreOf(evaluation);
  const bool is_best = !state_.has_best_score() || score > state_.best_score();
  stopping_.Observe(score);
  return is_best;
}

// Saves a checkpoint, and stops if all ranks have succeeded. Otherwise training goes on, since
// stopping would lose its work.
absl::Status TrainingLoop::TryToStop() {
  GM_ASSIGN_OR_RETURN(const bool is_saved,
                      deps_.checkpointer.SaveNow(state_, StateOf(deps_.trainer, stopping_)));
  deps_.summary.set_was_stopped(is_saved);
  stop_awaits_checkpoint_ = !is_saved;
  return absl::OkStatus();
}

// The final checkpoint is saved before the closing evaluation counts and before the best weights
// are restored. A job that resumes from it then equals one that was longer from the start.
absl::Status TrainingLoop::Finish(bool has_trained) {
  if (has_trained && state_.loss_scale().skipped_steps() == step()) {
    return absl::OutOfRangeError(
        "every step has overflowed float16, so nothing was trained; use mixed_bfloat16, lower "
        "train.loss_scale.initial_scale, or scale the inputs");
  }
  std::optional<v1::EvalRecord> closing;
  if (deps_.eval.rows() > 0 && !IsEvaluationDue()) {
    GM_ASSIGN_OR_RETURN(closing, Evaluate());
  }
  deps_.reporter.SetPhase(v1::RankStatus::SAVING, step());
  GM_RETURN_IF_ERROR(deps_.checkpointer.Flush());
  if (has_trained && spec_.checkpoint().enabled()) {
    GM_RETURN_IF_ERROR(
        deps_.checkpointer.SaveNow(state_, StateOf(deps_.trainer, stopping_)).status());
  }
  if (closing) RecordEvaluation(*closing);
  if (!stopping_.RestoreBest()) return absl::OkStatus();
  // The last reported evaluation must describe the weights that are saved.
  v1::Record record;
  GM_ASSIGN_OR_RETURN(*record.mutable_eval(), Evaluate());
  Report(record);
  return absl::OkStatus();
}

void TrainingLoop::Report(const v1::Record& record) {
  state_.set_records(state_.records() + 1);
  if (deps_.context.rank() == 0) deps_.reporter.Report(record);
}

}  // namespace gradmesh::rank
