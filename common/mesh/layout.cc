#include "common/mesh/layout.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/text.h"

namespace gradmesh {

int GroupSize(const v1::Mesh& mesh, v1::Axes axes) {
  return (axes & v1::DATA ? mesh.data() : 1) * (axes & v1::MODEL ? mesh.model() : 1);
}

int IndexInGroup(const v1::Mesh& mesh, v1::Axes axes, int rank) {
  const int data = axes & v1::DATA ? rank / mesh.model() : 0;
  return axes & v1::MODEL ? data * mesh.model() + rank % mesh.model() : data;
}

std::vector<int> GroupOf(const v1::Mesh& mesh, v1::Axes axes, int rank) {
  const v1::Axes fixed = OtherAxes(axes);
  std::vector<int> members;
  for (int other = 0; other < RankCount(mesh); ++other) {
    if (IndexInGroup(mesh, fixed, other) == IndexInGroup(mesh, fixed, rank)) {
      members.push_back(other);
    }
  }
  return members;
}

v1::Axes SplitAxes(const v1::VariablePlan& layout) {
  int axes = v1::UNSHARDED;
  for (const int dim : layout.dims()) axes |= dim;
  return static_cast<v1::Axes>(axes);
}

Box ShardOf(const v1::Mesh& mesh, const v1::VariablePlan& layout, std::span<const int64_t> shape,
            int rank) {
  Box box;
  for (int d = 0; d < std::ssize(shape); ++d) {
    const v1::Axes axes = layout.dims(d);
    const Range share = EvenShare(shape[d], GroupSize(mesh, axes), IndexInGroup(mesh, axes, rank));
    box.offset.push_back(share.begin);
    box.shape.push_back(share.size());
  }
  return box;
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

std::string_view AxesName(v1::Axes axes) {
  return std::array{"unsharded", "data", "model", "data+model"}.at(axes);
}

std::string FormatRanks(const v1::Plan& plan) {
  return absl::StrCat(Counted(RankCount(plan.mesh()), plan.device() == v1::CUDA ? "GPU" : "rank"),
                      " (", FormatMesh(plan.mesh()), ")");
}

std::string FormatLayout(const v1::VariablePlan& layout) {
  const auto name = [](std::string* out, int axes) {
    *out += AxesName(static_cast<v1::Axes>(axes));
  };
  return absl::StrCat("[", absl::StrJoin(layout.dims(), ", ", name), "]");
}

std::string FormatMesh(const v1::Mesh& mesh) {
  return absl::StrCat("data=", mesh.data(), ",model=", mesh.model());
}

}  // namespace gradmesh
