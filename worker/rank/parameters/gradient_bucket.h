#ifndef GRADMESH_WORKER_RANK_PARAMETERS_GRADIENT_BUCKET_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_GRADIENT_BUCKET_H_

#include <span>

#include "worker/rank/parameters/dense_shard.h"

namespace gradmesh::rank {

// Sums the gradients of some replicas over all ranks, in one exchange.
class GradientBucket {
 public:
  // Moves the gradients into one buffer.
  explicit GradientBucket(std::span<DenseShard* const> replicas);

  // In the background, the sums are ready after Communicator::FinishStarted.
  absl::Status Reduce(const RankContext& context, bool in_background) const;

 private:
  at::Tensor buffer_;
  bool is_reduce_scatter_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_GRADIENT_BUCKET_H_
