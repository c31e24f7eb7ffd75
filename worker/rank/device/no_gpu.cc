#include "worker/rank/device/gpu.h"

namespace gradmesh::rank {

absl::StatusOr<std::unique_ptr<Gpu>> Gpu::Open() {
  return absl::FailedPreconditionError(
      "this gradmesh was built without CUDA (./dev build --cuda makes one with it)");
}

}  // namespace gradmesh::rank
