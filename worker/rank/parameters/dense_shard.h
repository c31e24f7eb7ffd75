#ifndef GRADMESH_WORKER_RANK_PARAMETERS_DENSE_SHARD_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_DENSE_SHARD_H_

#include "worker/rank/parameters/shard.h"

namespace gradmesh::rank {

// A variable that the graph sees as a tensor, and that gets a dense gradient from autograd. This
// class is a replica, whose gradient a Bucket sums, or a tensor-parallel shard.
class DenseShard : public Shard {
 public:
  // The graph sees it in `type`.
  DenseShard(const v1::Variable& variable, const v1::VariablePlan& layout,
             const RankContext& context, at::ScalarType type);

  // The autograd leaf that stands for the variable. It holds values between Acquire and Release,
  // which enclose each pass of a block that uses it. All ranks must call these together.
  const at::Tensor& leaf() const { return leaf_; }
  // Says that Acquire will follow soon.
  virtual absl::Status Prefetch() { return absl::OkStatus(); }
  virtual absl::Status Acquire();
  void Release();

  // Takes what one block has found. One that is not defined is zero.
  virtual absl::Status AddGradient(at::Tensor gradient);

  absl::StatusOr<Gradient> TakeGradient() override;

 protected:
  // Makes the leaf a tensor of its own, which has memory only while it is in use.
  void UseCopy(at::IntArrayRef shape, at::ScalarType type);
  // Returns whether the leaf has just been given memory, which the caller must then fill.
  bool Allocate();
  void Accumulate(at::Tensor gradient);
  static at::Tensor InFloat32(at::Tensor gradient);

 private:
  friend class GradientBucket;

  at::Tensor leaf_;
  bool is_copy_ = false;
  bool has_memory_ = true;
  at::Tensor gradient_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_DENSE_SHARD_H_
