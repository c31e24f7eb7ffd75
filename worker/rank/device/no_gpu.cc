#include "worker/rank/device/gpu.h"

namespace gradmesh::rank {

absl::StatusOr<std::unique_ptr<Gpu>> Gpu::Open() {
  return absl::FailedPreconditionError("gradmesh-rank has no CUDA; gradmesh-rank-cuda has");
}

}  // namespace gradmesh::rank
