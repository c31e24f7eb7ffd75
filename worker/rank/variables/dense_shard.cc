#include "worker/rank/variables/dense_shard.h"

#include "common/base/status.h"

namespace gradmesh::rank {

DenseShard::DenseShard(const v1::Variable& variable, const v1::VariablePlan& layout,
                       const Site& site)
    : Shard(variable, layout, site) {
  set_leaf(values());
}

absl::Status DenseShard::AddGradient(at::Tensor gradient) {
  if (gradient.defined()) Accumulate(std::move(gradient));
  return absl::OkStatus();
}

absl::StatusOr<Gradient> DenseShard::TakeGradient() {
  const at::Tensor gradient =
      gradient_.defined() ? std::exchange(gradient_, {}) : site().device().Zeros(box().shape);
  if (layout().use() != v1::VariablePlan::REPLICA) {
    GM_RETURN_IF_ERROR(site().AllReduce(OtherAxes(SplitAxes(layout())), gradient));
  }
  return Gradient{gradient};
}

void DenseShard::set_leaf(const at::Tensor& tensor) {
  // With a version of its own, so that autograd does not object when the storage is refilled.
  leaf_ = tensor.variable_data().requires_grad_(variable().trainable());
}

void DenseShard::Accumulate(at::Tensor gradient) {
  if (gradient_.defined()) {
    gradient_.add_(gradient);
  } else {
    gradient_ = Own(std::move(gradient));
  }
}

GatheredShard::GatheredShard(const v1::Variable& variable, const v1::VariablePlan& layout,
                             const Site& site)
    : DenseShard(variable, layout, site), pieces_(variable.shape(), partner_boxes()) {
  const std::vector<int64_t> shape(variable.shape().begin(), variable.shape().end());
  set_leaf(site.device().Empty(shape, values().scalar_type()));
  Release();
}

absl::Status GatheredShard::Acquire() {
  if (std::exchange(is_whole_, true)) return absl::OkStatus();
  // Into the same storage as before, which the tensors that autograd has saved still point to.
  const at::Storage& storage = leaf().storage();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
  const at::Tensor whole = leaf().variable_data();
  const at::Tensor buffer = pieces_.BufferFor(whole);
  GM_RETURN_IF_ERROR(partners().AllGather(site().device().stream(), values().data_ptr(),
                                          buffer.data_ptr(),
                                          Scaled(pieces_.ranges(), whole.element_size())));
  pieces_.Unpack(buffer, whole);
  return absl::OkStatus();
}

void GatheredShard::Release() {
  leaf().storage().set_data_ptr_noswap(at::DataPtr(nullptr, leaf().device()));
  is_whole_ = false;
}

absl::Status GatheredShard::AddGradient(at::Tensor gradient) {
  const Device& device = site().device();
  const at::Tensor packed =
      pieces_.Pack(gradient.defined() ? gradient : device.Zeros(leaf().sizes()));
  at::Tensor mine = device.Empty(box().shape);
  GM_RETURN_IF_ERROR(partners().ReduceScatter(device.stream(), packed.data_ptr(), pieces_.ranges(),
                                              mine.data_ptr(), comm::Type::kFloat32));
  Accumulate(std::move(mine));
  return absl::OkStatus();
}

absl::StatusOr<Gradient> SplitSlotsShard::TakeGradient() {
  GM_ASSIGN_OR_RETURN(const Gradient whole, DenseShard::TakeGradient());
  return Gradient{TrainedPartOf(whole.values)};
}

absl::Status SplitSlotsShard::ShareUpdate() {
  const std::vector<Range> parts = EvenShares(box().elements(), site().world().size());
  return site().world().AllGather(site().device().stream(),
                                  DataOf<float>(values()) + parts[site().rank()].begin,
                                  values().data_ptr(), Scaled(parts, sizeof(float)));
}

Bucket::Bucket(std::span<DenseShard* const> replicas)
    : scattered_(replicas[0]->layout().split_slots()) {
  if (replicas.size() == 1 && replicas[0]->gradient_.defined()) {
    buffer_ = replicas[0]->gradient_;
    return;
  }
  // A GPU's optimizer reads vectors only from a gradient that is aligned. Nothing reads the gaps.
  const int64_t alignment = replicas[0]->values().is_cpu() || scattered_ ? 1 : 4;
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

absl::Status Bucket::Sum(const Site& site, bool in_background) const {
  if (!in_background && !scattered_) return site.AllReduce(v1::DATA_AND_MODEL, buffer_);
  return site.world().StartSum(site.device().stream(), buffer_.data_ptr(), buffer_.numel(),
                               comm::Type::kFloat32, scattered_);
}

}  // namespace gradmesh::rank
