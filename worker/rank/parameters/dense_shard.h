#ifndef GRADMESH_WORKER_RANK_PARAMETERS_DENSE_SHARD_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_DENSE_SHARD_H_

#include <span>

#include "worker/rank/parameters/pieces.h"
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

 private:
  friend class Bucket;

  at::Tensor leaf_;
  bool is_copy_ = false;
  bool has_memory_ = true;
  at::Tensor gradient_;
};

// A replica of which each rank updates one part.
class Zero1Shard final : public DenseShard {
 public:
  using DenseShard::DenseShard;

  absl::StatusOr<Gradient> TakeGradient() override;
  Range trained_elements() const override {
    return EvenShare(box().elements(), context().world().size(), context().rank());
  }
  bool counts_in_sums() const override { return true; }
  absl::Status ShareUpdate() override;
};

// A split variable that is whole only while a block uses it.
class FsdpShard final : public DenseShard {
 public:
  FsdpShard(const v1::Variable& variable, const v1::VariablePlan& layout,
            const RankContext& context, at::ScalarType type);
  FsdpShard(const FsdpShard&) = delete;
  FsdpShard& operator=(const FsdpShard&) = delete;
  ~FsdpShard() override;

  absl::Status Prefetch() override;
  absl::Status Acquire() override;
  absl::Status AddGradient(at::Tensor gradient) override;

 private:
  const Pieces pieces_;
  // Defined while the pieces are on their way into it.
  at::Tensor arriving_;
};

// Sums the gradients of some replicas over all ranks, in one exchange.
class Bucket {
 public:
  // Moves the gradients into one buffer.
  explicit Bucket(std::span<DenseShard* const> replicas);

  // In the background, the sums are ready after Communicator::FinishStarted.
  absl::Status Sum(const RankContext& context, bool in_background) const;

 private:
  at::Tensor buffer_;
  bool scattered_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_DENSE_SHARD_H_
