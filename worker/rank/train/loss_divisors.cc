#include "worker/rank/train/loss_divisors.h"

#include <algorithm>

#include "ATen/TensorOperators.h"
#include "common/base/status.h"
#include "worker/rank/executor/batch_passes.h"

namespace gradmesh::rank {

absl::StatusOr<LossDivisors> LossDivisors::Find(ShardedModel& model, const RankContext& context,
                                                const std::vector<Batch>& batches,
                                                uint64_t random_key) {
  const auto& objectives = model.graph().objectives();
  LossDivisors divisors(model.graph(), context.device());
  if (std::ranges::none_of(objectives, &v1::Objective::has_counted)) return divisors;
  divisors.counted_ = context.device().Zeros({objectives.size()}, at::kDouble);
  const auto count = [&](const Tape& tape) {
    for (int i = 0; i < objectives.size() && !tape.pass.batch.is_dummy(); ++i) {
      if (objectives[i].has_counted()) {
        divisors.counted_[i].add_(tape.At(objectives[i].counted()).sum(at::kDouble));
      }
    }
    return absl::OkStatus();
  };
  GM_RETURN_IF_ERROR(CountBatch(model, batches, random_key, count));
  GM_RETURN_IF_ERROR(context.AllReduce(context.world(), divisors.counted_));
  return divisors;
}

LossSeeder LossDivisors::Seeder(double scale) const {
  return [this, scale](const Batch& batch, int64_t i, at::IntArrayRef shape,
                       const at::Tensor& sample_weight) {
    const v1::Objective& objective = graph_->objectives(static_cast<int>(i));
    const v1::Value& losses = graph_->values(objective.losses());
    const bool is_counted = objective.has_counted() && !objective.has_no_divisor();
    // One micro-batch of one rank has all of the global losses, and the others have none.
    const int64_t all = losses.is_global()
                            ? Product(shape)
                            : Product(shape) * batch.global_rows / batch.tensor_rows();
    const int64_t count = is_counted || objective.has_no_divisor() ? 1 : std::max<int64_t>(1, all);
    at::Tensor gradient = device_->Empty(shape, ToScalarType(losses.type()))
                              .fill_(batch.is_dummy() ? 0 : scale * objective.weight() / count);
    if (is_counted) gradient.mul_(counted_[i].reciprocal().masked_fill(counted_[i] == 0, 0));
    if (sample_weight.defined()) gradient.mul_(sample_weight.detach());
    return gradient;
  };
}

}  // namespace gradmesh::rank
