#include "worker/rank/parameters/dense_shard.h"

#include "common/base/status.h"

namespace gradmesh::rank {
namespace {

at::Tensor InFloat32(at::Tensor gradient) {
  if (gradient.scalar_type() == at::kFloat) return gradient;
  return gradient.to(at::kFloat, /*non_blocking=*/false, /*copy=*/false,
                     at::MemoryFormat::Contiguous);
}

}  // namespace

DenseShard::DenseShard(const v1::Variable& variable, const v1::VariablePlan& layout,
                       const RankContext& context, at::ScalarType type)
    : Shard(variable, layout, context),
      // With a version of its own, so that autograd does not object when the values change.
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

FsdpShard::FsdpShard(const v1::Variable& variable, const v1::VariablePlan& layout,
                     const RankContext& context, at::ScalarType type)
    : DenseShard(variable, layout, context, ToScalarType(variable.type())),
      pieces_(variable.shape(), partner_boxes()) {
  UseCopy(Box::Whole(variable.shape()).shape, type);
}

FsdpShard::~FsdpShard() {
  // After an error, an exchange that wrote to freed memory would end the rank before its report.
  if (arriving_.defined()) partners().FinishStarted(context().device().stream()).IgnoreError();
}

absl::Status FsdpShard::Prefetch() {
  if (!Allocate()) return absl::OkStatus();
  arriving_ = pieces_.BufferFor(leaf().variable_data());
  const Range own = pieces_.ranges()[partners().rank()];
  arriving_.view(-1).narrow(0, own.begin, own.size()).copy_(values().view(-1));
  return partners().StartGather(context().device().stream(), arriving_.data_ptr(),
                                Scaled(pieces_.ranges(), arriving_.element_size()));
}

absl::Status FsdpShard::Acquire() {
  GM_RETURN_IF_ERROR(Prefetch());
  if (!arriving_.defined()) return absl::OkStatus();
  GM_RETURN_IF_ERROR(partners().FinishStarted(context().device().stream()));
  pieces_.Unpack(std::exchange(arriving_, {}), leaf().variable_data());
  return absl::OkStatus();
}

absl::Status FsdpShard::AddGradient(at::Tensor gradient) {
  const Device& device = context().device();
  if (!gradient.defined()) gradient = device.Zeros(leaf().sizes());
  const at::Tensor packed = pieces_.Pack(InFloat32(std::move(gradient)));
  at::Tensor mine = device.Empty(box().shape);
  GM_RETURN_IF_ERROR(partners().ReduceScatter(device.stream(), packed.data_ptr(), pieces_.ranges(),
                                              mine.data_ptr(), comm::Type::kFloat32));
  Accumulate(std::move(mine));
  return absl::OkStatus();
}

absl::StatusOr<Gradient> Zero1Shard::TakeGradient() {
  GM_ASSIGN_OR_RETURN(const Gradient whole, DenseShard::TakeGradient());
  return Gradient{TrainedPartOf(whole.values)};
}

absl::Status Zero1Shard::ShareUpdate() {
  const std::vector<Range> parts = EvenShares(box().elements(), context().world().size());
  return context().world().AllGather(context().device().stream(),
                                     DataOf<float>(values()) + parts[context().rank()].begin,
                                     values().data_ptr(), Scaled(parts, sizeof(float)));
}

Bucket::Bucket(std::span<DenseShard* const> replicas)
    : scattered_(replicas[0]->layout().split_slots()) {
  if (replicas.size() == 1 && replicas[0]->gradient_.defined()) {
    buffer_ = replicas[0]->gradient_;
    return;
  }
  // A GPU's optimizer reads vectors only from a gradient that is aligned. Nothing reads the gaps.
  // A single variable gets no gap, because the ranks that have its gradient send that as it is.
  const bool has_gaps = !replicas[0]->values().is_cpu() && !scattered_ && replicas.size() > 1;
  const int64_t alignment = has_gaps ? 4 : 1;
  const auto room = [&](const Box& box) { return CeilDiv(box.elements(), alignment) * alignment; };
  int64_t elements = 0;
  for (const DenseShard* replica : replicas) elements += room(replica->box());
  buffer_ = replicas[0]->values().new_empty({elements});
  int64_t at = 0;
  for (DenseShard* replica : replicas) {
    const Box& box = replica->box();
    const at::Tensor part = buffer_.narrow(0, at, box.elements()).view(box.shape);
    replica->gradient_ =
        replica->gradient_.defined() ? part.copy_(replica->gradient_) : part.zero_();
    at += room(box);
  }
}

absl::Status Bucket::Sum(const RankContext& context, bool in_background) const {
  if (!in_background && !scattered_) return context.AllReduce(context.world(), buffer_);
  return context.world().StartSum(context.device().stream(), buffer_.data_ptr(), buffer_.numel(),
                                  comm::Type::kFloat32, scattered_);
}

}  // namespace gradmesh::rank
