#include "worker/rank/parameters/shard.h"

#include "ATen/ops/empty.h"
#include "ATen/ops/linalg_qr.h"
#include "common/base/random.h"
#include "worker/rank/parameters/box_packer.h"

namespace gradmesh::rank {
namespace {

kernels::Distribution DistributionOf(const v1::Fill& fill) {
  using Kind = kernels::Distribution::Kind;
  const Kind kind = fill.draw() == v1::Fill::UNIFORM            ? Kind::kUniform
                    : fill.draw() == v1::Fill::NORMAL           ? Kind::kNormal
                    : fill.draw() == v1::Fill::TRUNCATED_NORMAL ? Kind::kTruncatedNormal
                                                                : Kind::kZero;
  return {kind, static_cast<float>(fill.offset()), static_cast<float>(fill.scale())};
}

// Returns a random orthogonal matrix. Only this initializer needs the whole variable on each rank
// for a moment.
at::Tensor Orthogonal(std::span<const int64_t> shape, uint64_t key) {
  const int64_t columns = shape.back();
  const int64_t rows = Product(shape) / columns;
  const at::Tensor noise =
      at::empty({std::max(rows, columns), std::min(rows, columns)}, at::kFloat);
  kernels::CpuKernels().Fill({}, {kernels::Distribution::Kind::kNormal, 0, 1}, key,
                             Runs(shape, Box::Whole(shape)), DataOf<float>(noise));
  const auto [q, r] = at::linalg_qr(noise.to(at::kDouble));
  const at::Tensor unique = q.mul(r.diagonal().sign());
  return (rows < columns ? unique.t() : unique)
      .reshape(at::IntArrayRef(shape.data(), shape.size()));
}

}  // namespace

Shard::Shard(const v1::Variable& variable, const v1::VariablePlan& layout,
             const RankContext& context)
    : variable_(variable),
      layout_(layout),
      context_(context),
      box_(ShardOf(context.mesh(), layout, variable.shape(), context.rank())),
      values_(context.device().PersistentZeros(box_.shape, ToScalarType(variable.type()))) {
  for (const int peer : GroupOf(context.mesh(), SplitAxes(layout), context.rank())) {
    shard_boxes_.push_back(ShardOf(context.mesh(), layout, variable.shape(), peer));
  }
}

void Shard::Initialize(int64_t seed) {
  const uint64_t key = DeriveKey(DeriveKey(seed, "initialize"), variable_.name());
  const v1::Fill& fill = variable_.fill();
  const Device& device = context_.device();
  if (fill.draw() == v1::Fill::ORTHOGONAL) {
    values_.copy_(InArray(Orthogonal(variable_.shape(), key), box_).mul(fill.scale()));
  } else if (fill.draw() == v1::Fill::IDENTITY) {
    values_.diagonal(box_.offset.at(0) - box_.offset.at(1)).fill_(fill.scale());
  } else {
    device.kernels().Fill(device.stream(), DistributionOf(fill), key, Runs(variable_.shape(), box_),
                          DataOf<float>(values_));
  }
  if (fill.ones_end() > fill.ones_begin()) {
    const auto local = [&](int64_t at) { return std::max<int64_t>(0, at - box_.offset.at(0)); };
    values_.slice(0, local(fill.ones_begin()), local(fill.ones_end())).fill_(1);
  }
}

}  // namespace gradmesh::rank
