#include "worker/rank/variables/shard.h"

#include "common/base/random.h"

namespace gradmesh::rank {
namespace {

kernels::Distribution DistributionOf(const v1::Fill& fill) {
  using Draw = kernels::Distribution::Draw;
  const Draw draw = fill.draw() == v1::Fill::UNIFORM            ? Draw::kUniform
                    : fill.draw() == v1::Fill::NORMAL           ? Draw::kNormal
                    : fill.draw() == v1::Fill::TRUNCATED_NORMAL ? Draw::kTruncatedNormal
                                                                : Draw::kZero;
  return {draw, static_cast<float>(fill.offset()), static_cast<float>(fill.scale())};
}

}  // namespace

Shard::Shard(const v1::Variable& variable, const v1::VariablePlan& layout, const Site& site)
    : variable_(variable),
      layout_(layout),
      site_(site),
      box_(ShardOf(site.mesh(), layout, variable.shape(), site.rank())),
      values_(site.device().State(box_.shape, ToScalarType(variable.type()))) {
  for (const int partner : GroupOf(site.mesh(), SplitAxes(layout), site.rank())) {
    partner_boxes_.push_back(ShardOf(site.mesh(), layout, variable.shape(), partner));
  }
}

void Shard::Initialize(int64_t seed) {
  const uint64_t key = DeriveKey(DeriveKey(seed, "initialize"), variable_.name());
  site_.device().kernels().Fill(site_.device().stream(), DistributionOf(variable_.fill()), key,
                                Runs(variable_.shape(), box_), DataOf<float>(values_));
}

}  // namespace gradmesh::rank
