#include "worker/rank/ops/random_stream.h"

#include <algorithm>

#include "common/base/random.h"

namespace gradmesh::rank {

RandomStream::RandomStream(const Binding& binding, const v1::Value& like)
    : node_(binding.node().origin()),
      like_(&like),
      part_(like.has_split_dimension() ? binding.PartOf(like) : Range{}) {
  if (like.has_row_dimension()) row_dimension_ = like.row_dimension();
}

RandomStream RandomStream::WithRowsIn(int dimension) const {
  RandomStream stream = *this;
  stream.row_dimension_ = dimension;
  return stream;
}

uint64_t RandomStream::Key(const Pass& pass) const {
  return RandomBits(pass.training ? pass.random_key : pass.batch.evaluation_key, node_);
}

Runs RandomStream::GlobalPart(const Batch& batch, std::span<const int64_t> shape, Box block) const {
  std::vector<int64_t> whole(shape.begin(), shape.end());
  if (row_dimension_) {
    const Range rows = like_->has_group_rows() ? batch.group : batch.share;
    const int64_t per_row = whole.at(*row_dimension_) / std::max<int64_t>(1, rows.size());
    whole[*row_dimension_] = batch.global_rows * per_row;
    block.offset[*row_dimension_] += rows.begin * per_row;
  }
  if (like_->has_split_dimension()) {
    whole[like_->split_dimension()] = like_->shape(like_->split_dimension()).size();
    block.offset[like_->split_dimension()] += part_.begin;
  }
  return {whole, block};
}

at::Tensor DropoutMask::operator()(const at::Tensor& x) const {
  if (rate >= 1) return x * 0;
  const at::Tensor in = x.to(at::kFloat).contiguous();
  at::Tensor out = device.Empty(in.sizes());
  device.kernels().Dropout(device.stream(), rate, key, part, DataOf<float>(in), DataOf<float>(out));
  return out.to(x.scalar_type());
}

}  // namespace gradmesh::rank
