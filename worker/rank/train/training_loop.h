#ifndef GRADMESH_WORKER_RANK_TRAIN_TRAINING_LOOP_H_
#define GRADMESH_WORKER_RANK_TRAIN_TRAINING_LOOP_H_

#include <chrono>
#include <deque>

#include "common/job/batch_schedule.h"
#include "worker/rank/checkpoint/checkpointer.h"
#include "worker/rank/feed/batch_reader.h"
#include "worker/rank/train/early_stopping.h"
#include "worker/rank/train/trainer.h"

namespace gradmesh::rank {

// Runs the steps, evaluations and checkpoints of one attempt. All ranks do each of these at the
// same step: a rank that wants to save or stop tells the others through ControlFlags.
class TrainingLoop {
 public:
  struct Dependencies {
    const v1::Task& task;
    const RankContext& context;
    Trainer& trainer;
    const BatchReader& train;
    const BatchReader& eval;
    Checkpointer& checkpointer;
    RankReporter& reporter;
    v1::RankSummary& summary;
  };

  explicit TrainingLoop(const Dependencies& deps);

  // Trains, resuming from the task's checkpoint if it has one. Afterwards the shards hold the job's
  // final weights, unless the summary says that the attempt was stopped.
  absl::Status Run(FileSystem& files);

  int64_t step() const { return state_.position().step(); }

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status Train(FileSystem& files, const BatchSchedule& schedule);
  absl::Status Step(const std::vector<Batch>& batches, const v1::Position& after);
  ControlFlags OwnControlFlags();
  // Waits for the results of the pending steps, except for the newest `all_but`.
  absl::Status ReadSteps(size_t all_but);
  absl::Status ReportCompleteSteps();
  void ReportActivity();
  bool IsEvaluationDue() const;
  absl::StatusOr<v1::EvalRecord> Evaluate();
  // Reports an evaluation and counts it for early stopping. Returns whether it is the best so far.
  bool RecordEvaluation(const v1::EvalRecord& evaluation);
  absl::Status TryToStop();
  absl::Status Finish(bool has_trained);
  void Report(const v1::Record& record);

  const Dependencies deps_;
  const v1::JobSpec& spec_;
  v1::TrainingState state_;
  EarlyStopping stopping_;
  const double peak_flops_;
  // These steps have been launched, but their results have not been read from the device.
  std::deque<std::pair<v1::Record, PendingStep>> unread_;
  // These records have been read, but their losses still lack the late penalties.
  std::deque<v1::Record> incomplete_;
  Clock::time_point last_end_;
  StepTimer timer_;
  double reported_checkpoint_seconds_ = 0;
  v1::RankActivity activity_;
  // `agreed_` holds the requests that all ranks know of and have not yet acted on.
  // `has_sent_flags_` keeps this rank from repeating its request until they have.
  ControlFlags agreed_;
  bool has_sent_flags_ = false;
  // A stop is due but its checkpoint has failed. The loop stops at the next checkpoint that all
  // ranks can save.
  bool stop_awaits_checkpoint_ = false;
  int64_t requests_seen_ = 0;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_TRAINING_LOOP_H_
