#include "worker/rank/checkpoint/state.h"

#include "common/base/status.h"
#include "common/checkpoint/model_files.h"
#include "common/checkpoint/reader.h"
#include "common/checkpoint/resumable.h"
#include "common/job/failure.h"

namespace gradmesh::rank {
namespace {

absl::Status Load(checkpoint::Reader& reader, const Device& device, const StatePart& part) {
  int64_t at = 0;
  for (const Box& slab : Slabs(part.piece.box)) {
    const at::Tensor values = part.values.narrow(0, at, slab.elements());
    const at::Tensor host =
        values.is_cpu() ? values : device.HostBuffer(values.sizes(), values.scalar_type());
    GM_RETURN_IF_ERROR(
        reader.Read(part.piece.tensor, part.piece.type, slab, static_cast<char*>(host.data_ptr())));
    if (!values.is_cpu()) values.copy_(host);
    at += slab.elements();
  }
  return absl::OkStatus();
}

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
    GM_RETURN_IF_ERROR(Load(reader, context.device(), part));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<StatePart> StateOf(const Trainer& trainer, const EarlyStopping& stopping) {
  std::vector<StatePart> parts;
  // `values` holds these elements of the shard.
  const auto add = [&](const std::string& name, const Shard& shard, const at::Tensor& values,
                       Range elements, bool is_ours) {
    const v1::Variable& variable = shard.variable();
    // The buffers of an exported model may well hold infinities, as masks do.
    const v1::DataType type =
        values.scalar_type() == at::kBFloat16 ? v1::BFLOAT16 : variable.type();
    const bool must_be_finite =
        variable.type() == v1::FLOAT32 && (variable.trainable() || variable.has_fill());
    int64_t at = 0;
    for (const Box& box : BoxesOf(shard.box(), elements)) {
      parts.push_back({{name,
                        checkpoint::TypeName(type),
                        {variable.shape().begin(), variable.shape().end()},
                        box},
                       values.view(-1).narrow(0, at, box.elements()),
                       is_ours,
                       must_be_finite});
      at += box.elements();
    }
  };
  for (size_t i = 0; i < trainer.shards().size(); ++i) {
    const Shard& shard = *trainer.shards()[i];
    const std::string& name = shard.variable().name();
    const Range all = {0, shard.box().elements()};
    add(checkpoint::WeightsOf(name), shard, shard.values(), all, shard.is_first_copy());
    if (stopping.best_weights().empty()) continue;
    add(checkpoint::BestOf(name), shard, stopping.best_weights()[i], all, shard.is_first_copy());
  }
  for (const Optimizer::Entry& entry : trainer.optimizer().entries()) {
    const Shard& shard = *entry.shard;
    for (size_t slot = 0; slot < entry.slots.size(); ++slot) {
      add(checkpoint::OptimizerStateName(shard.variable().name(), slot), shard, entry.slots[slot],
          shard.trained_elements(), shard.counts_in_sums());
    }
  }
  return parts;
}

absl::Status Restore(FileSystem& files, const v1::Task& task, const RankContext& context,
                     const Trainer& trainer, EarlyStopping& stopping, v1::TrainingState& state) {
  const absl::Status status = RestoreFrom(files, task, context, trainer, stopping, state);
  return BlameCheckpoint(status);
}

}  // namespace gradmesh::rank
