#include "worker/rank/train/training.h"

#include "common/base/status.h"
#include "common/checkpoint/saved_inputs.h"
#include "common/checkpoint/verified_uploads.h"
#include "worker/rank/checkpoint/model_writer.h"
#include "worker/rank/train/training_loop.h"

namespace gradmesh::rank {

absl::Status RunTraining(FileSystem& files, const v1::Task& task, const RankContext& context,
                         ShardedModel& model, RankReporter& reporter, v1::RankSummary& summary) {
  Trainer trainer(task.spec(), context, model);
  // First, because the cache that it reads may be cleared during a long run.
  checkpoint::Description description;
  if (context.rank() == 0) {
    const auto verified = checkpoint::VerifyingUploads(files, task.access());
    const auto inputs =
        checkpoint::WithSavedInputs(*verified, task.spec().model(), task.train().checkpoint());
    GM_ASSIGN_OR_RETURN(description,
                        checkpoint::DescribeModel(*inputs, task.spec(), task.train().data(),
                                                  task.train().program()));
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
