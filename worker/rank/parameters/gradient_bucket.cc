#include "worker/rank/parameters/gradient_bucket.h"

namespace gradmesh::rank {

GradientBucket::GradientBucket(std::span<DenseShard* const> replicas)
    : is_reduce_scatter_(replicas[0]->layout().split_slots()) {
  if (replicas.size() == 1 && replicas[0]->gradient_.defined()) {
    buffer_ = replicas[0]->gradient_;
    return;
  }
  // A GPU's optimizer reads vectors only from a gradient that is aligned. Nothing reads the gaps.
  // A single variable gets no gap, because the ranks that have its gradient send that as it is.
  const bool has_gaps =
      !replicas[0]->values().is_cpu() && !is_reduce_scatter_ && replicas.size() > 1;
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

absl::Status GradientBucket::Reduce(const RankContext& context, bool in_background) const {
  if (!in_background && !is_reduce_scatter_) return context.AllReduce(context.world(), buffer_);
  return context.world().StartSum(context.device().stream(), buffer_.data_ptr(), buffer_.numel(),
                                  comm::Type::kFloat32, is_reduce_scatter_);
}

}  // namespace gradmesh::rank
