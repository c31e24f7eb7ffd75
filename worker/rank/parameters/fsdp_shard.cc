#include "worker/rank/parameters/fsdp_shard.h"

#include <utility>

#include "common/base/status.h"

namespace gradmesh::rank {

FsdpShard::FsdpShard(const v1::Variable& variable, const v1::VariablePlan& layout,
                     const RankContext& context, at::ScalarType type)
    : DenseShard(variable, layout, context, ToScalarType(variable.type())),
      packer_(variable.shape(), shard_boxes()) {
  UseCopy(Box::Whole(variable.shape()).shape, type);
}

FsdpShard::~FsdpShard() {
  // After an error, an all-gather that wrote to freed memory would crash the rank before it had
  // reported the cause.
  if (arriving_.defined()) shard_group().FinishStarted(context().device().stream()).IgnoreError();
}

absl::Status FsdpShard::Prefetch() {
  if (!Allocate()) return absl::OkStatus();
  arriving_ = packer_.BufferFor(leaf().variable_data());
  const Range own = packer_.ranges()[shard_group().rank()];
  arriving_.view(-1).narrow(0, own.begin, own.size()).copy_(values().view(-1));
  return shard_group().StartGather(context().device().stream(), arriving_.data_ptr(),
                                   Scaled(packer_.ranges(), arriving_.element_size()));
}

absl::Status FsdpShard::Acquire() {
  GM_RETURN_IF_ERROR(Prefetch());
  if (!arriving_.defined()) return absl::OkStatus();
  GM_RETURN_IF_ERROR(shard_group().FinishStarted(context().device().stream()));
  packer_.Unpack(std::exchange(arriving_, {}), leaf().variable_data());
  return absl::OkStatus();
}

absl::Status FsdpShard::AddGradient(at::Tensor gradient) {
  const Device& device = context().device();
  if (!gradient.defined()) gradient = device.Zeros(leaf().sizes());
  const at::Tensor packed = packer_.Pack(InFloat32(std::move(gradient)));
  at::Tensor mine = device.Empty(box().shape);
  GM_RETURN_IF_ERROR(shard_group().ReduceScatter(
      device.stream(), packed.data_ptr(), packer_.ranges(), mine.data_ptr(), comm::Type::kFloat32));
  Accumulate(std::move(mine));
  return absl::OkStatus();
}

}  // namespace gradmesh::rank
