#include "worker/rank/train/training.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/storage/job_files.h"
#include "worker/rank/checkpoint/weights_file.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/train/training_loop.h"

namespace gradmesh::rank {
namespace {

// A full disk must not cost the whole training, so it keeps trying for a while.
absl::Status SaveModel(FileSystem& files, const v1::Task& task, const RankContext& context,
                       const Shards& shards, const checkpoint::Description& description,
                       RankReporter& reporter) {
  const auto save = [&] {
    for (const auto& [name, contents] : description) {
      GM_RETURN_IF_ERROR(WriteFile(files, JoinPath(task.directory(), name), contents));
    }
    return SaveWeights(files, JoinPath(task.directory(), job_files::kWeights), context, task,
                       shards);
  };
  const absl::Time deadline = absl::Now() + absl::Seconds(task.spec().recovery().save_timeout());
  for (absl::Duration pause = absl::Seconds(1);; pause = std::min(2 * pause, absl::Seconds(30))) {
    const absl::Status status = save();
    if (!absl::IsUnavailable(status) || IsDeviceAssert(status) || absl::Now() >= deadline) {
      return Annotate("the model is not saved", status);
    }
    reporter.Warn(absl::StrCat("cannot save the model, and will keep trying: ", status.message()));
    absl::SleepFor(std::min(pause, deadline - absl::Now()));
  }
}

}  // namespace

absl::Status RunTraining(FileSystem& files, const v1::Task& task, const RankContext& context,
                         ShardedModel& model, RankReporter& reporter, v1::RankSummary& summary) {
  Trainer trainer(task.spec(), context, model);
  // First, because the cache that it reads may be cleared during a long run.
  checkpoint::Description description;
  if (context.rank() == 0) {
    GM_ASSIGN_OR_RETURN(
        description,
        checkpoint::DescribeModel(files, task.spec(), task.train().data(), task.train().program()));
  }
  GM_ASSIGN_OR_RETURN(const BatchReader train,
                      BatchReader::Open(files, task, data::kTrain, context));
  GM_ASSIGN_OR_RETURN(const BatchReader eval, BatchReader::Open(files, task, data::kEval, context));
  Checkpointer checkpointer(files, task, context, reporter, description);
  TrainingLoop loop({task, context, trainer, train, eval, checkpointer, reporter, summary});
  GM_RETURN_IF_ERROR(loop.Run(files));
  if (!summary.was_stopped()) {
    reporter.SetPhase(v1::RankStatus::SAVING, loop.step());
    GM_RETURN_IF_ERROR(SaveModel(files, task, context, model.shards(), description, reporter));
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::rank
