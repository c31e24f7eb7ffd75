#ifndef GRADMESH_WORKER_RANK_PARAMETERS_GRADIENT_BUCKET_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_GRADIENT_BUCKET_H_

#include <span>

#include "worker/rank/parameters/dense_shard.h"

namespace gradmesh::rank {

// Sums the gradients of data-parallel (DDP) variables over all ranks, several variables in one
// collective. That is an all-reduce, or a reduce-scatter under ZeRO-1. The lowering pass chooses
// the buckets, and ShardedModel::Backward reduces each as soon as its gradients are complete.
class GradientBucket {
 public:
  // Moves the gradients into one flat buffer, of which the shards keep views. The buffer therefore
  // outlives the bucket.
  explicit GradientBucket(std::span<DenseShard* const> replicas);

  // All ranks must call this together. With `in_background`, and always under ZeRO-1, the sums are
  // ready only after Communicator::FinishStarted.
  absl::Status Reduce(const RankContext& context, bool in_background) const;

 private:
  at::Tensor buffer_;
  bool is_reduce_scatter_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_GRADIENT_BUCKET_H_
