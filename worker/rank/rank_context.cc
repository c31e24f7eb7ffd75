#include "worker/rank/rank_context.h"

#include "common/base/status.h"
#include "common/compiler/mesh/axes.h"

namespace gradmesh::rank {

absl::StatusOr<RankContext> RankContext::Join(const v1::Plan& plan, const Device& device,
                                              comm::Communicator& hosts, absl::Duration timeout) {
  if (hosts.size() != RankCount(plan.mesh())) {
    return absl::InternalError(absl::StrCat("the launch has ", hosts.size(),
                                            " ranks, but the mesh is ", FormatMesh(plan.mesh())));
  }
  RankContext context(plan, device);
  GM_ASSIGN_OR_RETURN(context.host_groups_, context.SplitAlongAxes(hosts));
  context.groups_ = context.host_groups_;
  context.world_ = context.host_world_ = &hosts;
  if (device.gpu() == nullptr) return context;
  GM_ASSIGN_OR_RETURN(context.owned_.emplace_back(), device.gpu()->Connect(hosts, timeout));
  context.world_ = context.owned_.back().get();
  GM_ASSIGN_OR_RETURN(context.groups_, context.SplitAlongAxes(*context.world_));
  return context;
}

absl::Status RankContext::Leave() {
  for (; !owned_.empty(); owned_.pop_back()) GM_RETURN_IF_ERROR(owned_.back()->Close());
  return absl::OkStatus();
}

int64_t RankContext::bytes_sent() const {
  const int64_t between_hosts = host_world().traffic().bytes_sent;
  return between_hosts + (device_.gpu() ? world().traffic().bytes_sent.load() : 0);
}

absl::Status RankContext::AllReduce(comm::Communicator& group, const at::Tensor& tensor) const {
  if (group.size() == 1) return absl::OkStatus();
  const comm::Type type =
      tensor.scalar_type() == at::kDouble ? comm::Type::kFloat64 : comm::Type::kFloat32;
  return group.AllReduce(device_.stream(), tensor.data_ptr(), tensor.numel(), type,
                         comm::Reduction::kSum);
}

absl::StatusOr<at::Tensor> RankContext::Await(const Download& download) const {
  if (download.done) GM_RETURN_IF_ERROR(world().Await([&] { return download.done->query(); }));
  return download.host;
}

absl::StatusOr<RankContext::Groups> RankContext::SplitAlongAxes(comm::Communicator& all) {
  Groups groups;
  for (const AxisSet axes : AxisSet::EverySubset()) {
    const int size = GroupSize(mesh(), axes);
    if (size == all.size() || (size == 1 && axes != AxisSet())) {
      groups[axes] = size == all.size() ? &all : groups.at(AxisSet());
      continue;
    }
    GM_ASSIGN_OR_RETURN(auto group, all.Split(IndexInGroup(mesh(), axes.Complement(), all.rank())));
    groups[axes] = owned_.emplace_back(std::move(group)).get();
  }
  return groups;
}

}  // namespace gradmesh::rank
