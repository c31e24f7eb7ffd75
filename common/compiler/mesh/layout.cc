#include "common/compiler/mesh/layout.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"

namespace gradmesh {

v1::VariablePlan ReplicatedLayout(int dimensions) {
  v1::VariablePlan layout;
  layout.mutable_dims()->Resize(dimensions, AxisSet().ToStored());
  return layout;
}

void ShardDimension(v1::VariablePlan& layout, int dimension, AxisSet axes) {
  layout.set_dims(dimension, axes.ToStored());
}

int DimensionShardedOver(const v1::VariablePlan& layout, AxisSet axes) {
  for (int d = 0; d < layout.dims_size(); ++d) {
    if (AxisSet::FromStored(layout.dims(d)) == axes) return d;
  }
  return -1;
}

AxisSet SplitAxes(const v1::VariablePlan& layout) {
  AxisSet axes;
  for (int d = 0; d < layout.dims_size(); ++d) axes = axes | AxisSet::FromStored(layout.dims(d));
  return axes;
}

Box ShardOf(const v1::Mesh& mesh, const v1::VariablePlan& layout, std::span<const int64_t> shape,
            int rank) {
  Box box;
  for (int d = 0; d < std::ssize(shape); ++d) {
    const AxisSet axes = AxisSet::FromStored(layout.dims(d));
    const Range share = EvenShare(shape[d], GroupSize(mesh, axes), IndexInGroup(mesh, axes, rank));
    box.offset.push_back(share.begin);
    box.shape.push_back(share.size());
  }
  return box;
}

std::vector<int64_t> ShardSizes(const v1::Mesh& mesh, const v1::VariablePlan& layout,
                                std::span<const int64_t> shape) {
  std::vector<int64_t> sizes(RankCount(mesh), 1);
  for (int d = 0; d < std::ssize(shape); ++d) {
    const AxisSet axes = AxisSet::FromStored(layout.dims(d));
    const int parts = GroupSize(mesh, axes);
    for (int rank = 0; rank < std::ssize(sizes); ++rank) {
      sizes[rank] *=
          parts == 1 ? shape[d] : EvenShare(shape[d], parts, IndexInGroup(mesh, axes, rank)).size();
    }
  }
  return sizes;
}

Range BatchShare(const v1::Plan& plan, int64_t batch_rows, int rank) {
  const auto& full = plan.batch_rows();
  const int64_t before = std::accumulate(full.begin(), full.begin() + rank, int64_t{0});
  const int64_t total = std::accumulate(full.begin() + rank, full.end(), before);
  return {CeilDiv(batch_rows * before, total), CeilDiv(batch_rows * (before + full[rank]), total)};
}

int64_t MicroBatchCount(const v1::Plan& plan, int64_t batch_rows) {
  const auto& full = plan.batch_rows();
  const int64_t total = std::accumulate(full.begin(), full.end(), int64_t{0});
  const int64_t largest = std::ranges::max(full);
  // An evaluation's batch may be larger than the one that the plan was costed for.
  const int64_t most =
      plan.micro_batch_rows() == 0 ? largest : std::min(largest, plan.micro_batch_rows());
  return CeilDiv(batch_rows, most * total / largest);
}

std::string FormatRanks(const v1::Plan& plan) {
  return absl::StrCat(Counted(RankCount(plan.mesh()), plan.device() == v1::CUDA ? "GPU" : "rank"),
                      " (", FormatMesh(plan.mesh()), ")");
}

std::string FormatLayout(const v1::VariablePlan& layout) {
  std::vector<std::string> names;
  names.reserve(layout.dims_size());
  for (int d = 0; d < layout.dims_size(); ++d) {
    names.push_back(AxisSet::FromStored(layout.dims(d)).Name());
  }
  return absl::StrCat("[", absl::StrJoin(names, ", "), "]");
}

}  // namespace gradmesh
