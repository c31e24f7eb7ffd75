#include "worker/rank/parameters/zero1_shard.h"

#include <vector>

#include "common/base/status.h"
#include "worker/rank/parameters/box_packer.h"

namespace gradmesh::rank {

absl::StatusOr<Gradient> Zero1Shard::TakeGradient() {
  GM_ASSIGN_OR_RETURN(const Gradient whole, DenseShard::TakeGradient());
  return Gradient{TrainedPartOf(whole.values)};
}

absl::Status Zero1Shard::AllGatherUpdate() {
  const std::vector<Range> parts = EvenShares(box().elements(), context().world().size());
  return context().world().AllGather(context().device().stream(),
                                     DataOf<float>(values()) + parts[context().rank()].begin,
                                     values().data_ptr(), Scaled(parts, sizeof(float)));
}

}  // namespace gradmesh::rank
