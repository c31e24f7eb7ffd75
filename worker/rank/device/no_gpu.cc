#include "worker/rank/device/gpu.h"

namespace gradmesh::rank {

absl::StatusOr<std::unique_ptr<Gpu>> Gpu::Open() {
  return absl::FailedPreconditionError(
      "gradmesh-rank is built without CUDA; jobs on GPUs need gradmesh-rank-cuda");
}

}  // namespace gradmesh::rank
