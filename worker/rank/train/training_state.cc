#include "worker/rank/train/training_state.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/checkpoint/model_files.h"
#include "common/checkpoint/resumable.h"
#include "common/job/failure.h"

namespace gradmesh::rank {
namespace {

absl::Status RestoreFrom(FileSystem& files, const v1::Task& task, const RankContext& context,
                         const Trainer& trainer, EarlyStopping& stopping,
                         v1::TrainingState& state) {
  GM_ASSIGN_OR_RETURN(checkpoint::Reader reader,
                      checkpoint::Reader::Open(files, task.train().checkpoint()));
  if (checkpoint::MonitorTheSame(reader.manifest().job(), task.spec())) {
    state = reader.manifest().state();
    const auto has_best = [&](const auto& shard) {
      return reader.Has(checkpoint::BestOf(shard->variable().name()));
    };
    if (std::ranges::any_of(trainer.shards(), has_best)) stopping.KeepWeights();
  }
  const v1::TrainingState& saved = reader.manifest().state();
  *state.mutable_position() = saved.position();
  if (saved.has_loss_scale()) *state.mutable_loss_scale() = saved.loss_scale();
  for (const StatePart& part : StateOf(trainer, stopping)) {
    GM_RETURN_IF_ERROR(LoadStatePart(reader, context.device(), part));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<StatePart> StateOf(const Trainer& trainer, const EarlyStopping& stopping) {
  std::vector<StatePart> parts;
  for (size_t i = 0; i < trainer.shards().size(); ++i) {
    const Shard& shard = *trainer.shards()[i];
    const std::string& name = shard.variable().name();
    const Range all = {0, shard.box().elements()};
    AppendStateParts(checkpoint::WeightsOf(name), shard, shard.values(), all,
                     shard.is_first_replica(), parts);
    if (stopping.best_weights().empty()) continue;
    AppendStateParts(checkpoint::BestOf(name), shard, stopping.best_weights()[i], all,
                     shard.is_first_replica(), parts);
  }
  for (const Optimizer::Entry& entry : trainer.optimizer().entries()) {
    const Shard& shard = *entry.shard;
    for (size_t index = 0; index < entry.state.size(); ++index) {
      AppendStateParts(checkpoint::OptimizerStateName(shard.variable().name(), index), shard,
                       entry.state[index], shard.trained_elements(), shard.counts_in_sums(), parts);
    }
  }
  return parts;
}

absl::Status RestoreTrainingState(FileSystem& files, const v1::Task& task,
                                  const RankContext& context, const Trainer& trainer,
                                  EarlyStopping& stopping, v1::TrainingState& state) {
  const absl::Status status = RestoreFrom(files, task, context, trainer, stopping, state);
  return BlameCheckpoint(status);
}

}  // namespace gradmesh::rank
