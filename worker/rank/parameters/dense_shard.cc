#include "worker/rank/parameters/dense_shard.h"

#include "common/base/status.h"

namespace gradmesh::rank {

DenseShard::DenseShard(const v1::Variable& variable, const v1::VariablePlan& layout,
                       const RankContext& context, at::ScalarType type)
    : Shard(variable, layout, context),
      // The leaf gets its own version counter, so that autograd does not object when the optimizer
      // changes the values.
      leaf_(values().variable_data().requires_grad_(variable.trainable())) {
  if (type != values().scalar_type()) UseCopy(box().shape, type);
}

absl::Status DenseShard::Acquire() {
  if (Allocate()) leaf_.variable_data().copy_(values());
  return absl::OkStatus();
}

void DenseShard::Release() {
  if (is_copy_ && std::exchange(has_memory_, false)) GiveUpMemory(leaf_);
}

absl::Status DenseShard::AddGradient(at::Tensor gradient) {
  if (gradient.defined()) Accumulate(std::move(gradient));
  return absl::OkStatus();
}

absl::StatusOr<Gradient> DenseShard::TakeGradient() {
  const at::Tensor gradient =
      gradient_.defined() ? std::exchange(gradient_, {}) : context().device().Zeros(box().shape);
  if (layout().use() != v1::VariablePlan::REPLICA) {
    GM_RETURN_IF_ERROR(context().AllReduce(context().group(ReplicaAxes(layout())), gradient));
  }
  return Gradient{gradient};
}

void DenseShard::UseCopy(at::IntArrayRef shape, at::ScalarType type) {
  leaf_ = context().device().Empty(shape, type).requires_grad_(variable().trainable());
  is_copy_ = has_memory_ = true;
  Release();
}

bool DenseShard::Allocate() {
  if (std::exchange(has_memory_, true)) return false;
  RegainMemory(leaf_);
  return true;
}

void DenseShard::Accumulate(at::Tensor gradient) {
  if (gradient_.defined()) {
    gradient_.add_(gradient);
  } else {
    gradient_ = Own(InFloat32(std::move(gradient)));
  }
}

at::Tensor DenseShard::InFloat32(at::Tensor gradient) {
  if (gradient.is_sparse()) gradient = gradient.to_dense();
  if (gradient.scalar_type() == at::kFloat) return gradient;
  return gradient.to(at::kFloat, /*non_blocking=*/false, /*copy=*/false,
                     at::MemoryFormat::Contiguous);
}

}  // namespace gradmesh::rank
