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

// Takes the steps, evaluations and checkpoints of one attempt. All ranks take the same ones: what
// one of them wants travels to the others with a step's loss.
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

  // Goes on from the task's checkpoint, if it has one. Unless the summary says that it was stopped,
  // the trainer then holds the job's model.
  absl::Status Run(FileSystem& files);

  int64_t step() const { return state_.position().step(); }

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status Train(FileSystem& files, const BatchSchedule& schedule);
  absl::Status Step(const std::vector<Batch>& batches, const v1::Position& after);
  ControlFlags OwnControlFlags();
  absl::Status ReadSteps(size_t all_but);
  absl::Status ReportCompleteSteps();
  void ReportActivity();
  bool IsEvaluationDue() const;
  absl::StatusOr<v1::EvalRecord> Evaluate();
  // Returns whether it is the best so far.
  bool RecordEvaluation(const v1::EvalRecord& evaluation);
  absl::Status TryToStop();
  absl::Status Finish(bool has_trained);
  void Report(const v1::Record& record);

  const Dependencies deps_;
  const v1::JobSpec& spec_;
  v1::TrainingState state_;
  EarlyStopping stopping_;
  std::deque<std::pair<v1::Record, PendingStep>> unread_;
  // Their losses wait for the late penalties.
  std::deque<v1::Record> incomplete_;
  Clock::time_point last_end_;
  StepTimer timer_;
  double reported_checkpoint_seconds_ = 0;
  v1::RankActivity activity_;
  // What ranks have wished and is not done yet; and whether this rank's wish is on its way.
  ControlFlags agreed_;
  bool has_sent_flags_ = false;
  // It would have stopped, and will at the next checkpoint that all ranks can save.
  bool stop_awaits_checkpoint_ = false;
  int64_t requests_seen_ = 0;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAIN_TRAINING_LOOP_H_
