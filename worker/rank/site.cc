#include "worker/rank/site.h"

#include "common/base/status.h"
#include "common/mesh/layout.h"

namespace gradmesh::rank {

absl::StatusOr<Site> Site::Join(const v1::Plan& plan, const Device& device,
                                comm::Communicator& hosts, absl::Duration patience) {
  if (hosts.size() != RankCount(plan.mesh())) {
    return absl::InternalError(absl::StrCat("the launch has ", hosts.size(),
                                            " ranks, but the mesh is ", FormatMesh(plan.mesh())));
  }
  Site site(plan, device);
  GM_ASSIGN_OR_RETURN(site.host_groups_, site.SplitAlongAxes(hosts));
  site.groups_ = site.host_groups_;
  if (device.gpu() == nullptr) return site;
  GM_ASSIGN_OR_RETURN(site.owned_.emplace_back(), device.gpu()->Connect(hosts, patience));
  GM_ASSIGN_OR_RETURN(site.groups_, site.SplitAlongAxes(*site.owned_.back()));
  return site;
}

absl::Status Site::Leave() {
  for (; !owned_.empty(); owned_.pop_back()) GM_RETURN_IF_ERROR(owned_.back()->Close());
  return absl::OkStatus();
}

int64_t Site::bytes_sent() const {
  const int64_t between_hosts = hosts_along(v1::DATA_AND_MODEL).traffic().bytes_sent;
  return between_hosts + (device_.gpu() ? world().traffic().bytes_sent.load() : 0);
}

absl::Status Site::AllReduce(v1::Axes axes, const at::Tensor& tensor) const {
  if (along(axes).size() == 1) return absl::OkStatus();
  const comm::Type type =
      tensor.scalar_type() == at::kDouble ? comm::Type::kFloat64 : comm::Type::kFloat32;
  return along(axes).AllReduce(device_.stream(), tensor.data_ptr(), tensor.numel(), type,
                               comm::Reduction::kSum);
}

absl::StatusOr<at::Tensor> Site::Await(const Download& download) const {
  if (download.done) GM_RETURN_IF_ERROR(world().Await([&] { return download.done->query(); }));
  return download.host;
}

absl::StatusOr<Site::Groups> Site::SplitAlongAxes(comm::Communicator& all) {
  Groups groups = {};
  for (const v1::Axes axes : {v1::UNSHARDED, v1::DATA, v1::MODEL, v1::DATA_AND_MODEL}) {
    const int size = GroupSize(mesh(), axes);
    if (size == all.size() || (size == 1 && axes != v1::UNSHARDED)) {
      groups[axes] = size == all.size() ? &all : groups[v1::UNSHARDED];
      continue;
    }
    GM_ASSIGN_OR_RETURN(auto group, all.Split(IndexInGroup(mesh(), OtherAxes(axes), all.rank())));
    groups[axes] = owned_.emplace_back(std::move(group)).get();
  }
  return groups;
}

}  // namespace gradmesh::rank
