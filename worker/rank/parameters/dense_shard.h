#ifndef GRADMESH_WORKER_RANK_PARAMETERS_DENSE_SHARD_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_DENSE_SHARD_H_

#include "worker/rank/parameters/shard.h"

namespace gradmesh::rank {

// A variable that the graph sees as a tensor, and that gets a dense gradient from autograd. By
// itself this class is a data-parallel (DDP) replica or a tensor-parallel shard. Zero1Shard and
// FsdpShard extend it.
class DenseShard : public Shard {
 public:
  // The graph sees the variable in `type`. Under mixed precision that is a 16-bit copy of the
  // master weights.
  DenseShard(const v1::Variable& variable, const v1::VariablePlan& layout,
             const RankContext& context, at::ScalarType type);

  // Returns the autograd leaf that stands for the variable. It holds values only between Acquire
  // and Release, which enclose each pass of a block that uses it. All ranks must call those
  // together.
  const at::Tensor& leaf() const { return leaf_; }
  // Starts any communication that the next Acquire needs.
  virtual absl::Status Prefetch() { return absl::OkStatus(); }
  virtual absl::Status Acquire();
  void Release();

  // Accumulates the gradient from one block's backward pass. An undefined tensor counts as zero.
  virtual absl::Status AddGradient(at::Tensor gradient);

  // A DDP gradient has already been summed by its GradientBucket. A split variable's gradient is
  // all-reduced here, over the ranks that hold the same shard.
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
