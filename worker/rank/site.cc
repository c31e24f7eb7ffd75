#include "worker/rank/site.h"

#include "common/base/status.h"
#include "common/mesh/layout.h"

namespace gradmesh::rank {

absl::StatusOr<Site> Site::Join(const v1::Plan& plan, const Device& device,
                                comm::Communicator& world) {
  if (world.size() != RankCount(plan.mesh())) {
    return absl::InternalError(absl::StrCat("the launch has ", world.size(),
                                            " ranks, but the mesh is ", FormatMesh(plan.mesh())));
  }
  Site site(plan, device);
  for (const v1::Axes axes : {v1::UNSHARDED, v1::DATA, v1::MODEL, v1::DATA_AND_MODEL}) {
    site.groups_[axes] = &world;
    if (GroupSize(plan.mesh(), axes) == world.size()) continue;
    GM_ASSIGN_OR_RETURN(site.owned_[axes],
                        world.Split(IndexInGroup(plan.mesh(), OtherAxes(axes), world.rank())));
    site.groups_[axes] = site.owned_[axes].get();
  }
  return site;
}

absl::Status Site::AllReduce(v1::Axes axes, const at::Tensor& tensor) const {
  const comm::Type type =
      tensor.scalar_type() == at::kDouble ? comm::Type::kFloat64 : comm::Type::kFloat32;
  return along(axes).AllReduce(device_.stream(), tensor.data_ptr(), tensor.numel(), type,
                               comm::Reduction::kSum);
}

}  // namespace gradmesh::rank
