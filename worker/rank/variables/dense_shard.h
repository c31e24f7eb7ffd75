#ifndef GRADMESH_WORKER_RANK_VARIABLES_DENSE_SHARD_H_
#define GRADMESH_WORKER_RANK_VARIABLES_DENSE_SHARD_H_

#include <span>

#include "worker/rank/variables/pieces.h"
#include "worker/rank/variables/shard.h"

namespace gradmesh::rank {

// A variable that the graph sees as a tensor, and that gets a dense gradient from autograd. This
// class is a replica, whose gradient a Bucket sums, or a tensor-parallel shard.
class DenseShard : public Shard {
 public:
  DenseShard(const v1::Variable& variable, const v1::VariablePlan& layout, const Site& site);

  // The autograd leaf that stands for the variable. It holds values between Acquire and Release,
  // which enclose each pass of a block that uses it. All ranks must call these together.
  const at::Tensor& leaf() const { return leaf_; }
  virtual absl::Status Acquire() { return absl::OkStatus(); }
  virtual void Release() {}

  // Takes what one block has found. One that is not defined is zero.
  virtual absl::Status AddGradient(at::Tensor gradient);

  absl::StatusOr<Gradient> TakeGradient() override;

 protected:
  void set_leaf(const at::Tensor& tensor);
  void Accumulate(at::Tensor gradient);

 private:
  friend class Bucket;

  at::Tensor leaf_;
  at::Tensor gradient_;
};

// A replica of which each rank updates one part.
class SplitSlotsShard final : public DenseShard {
 public:
  using DenseShard::DenseShard;

  absl::StatusOr<Gradient> TakeGradient() override;
  Range trained_elements() const override {
    return EvenShare(box().elements(), site().world().size(), site().rank());
  }
  bool counts_in_sums() const override { return true; }
  absl::Status ShareUpdate() override;
};

// A split variable that is whole only while a block uses it.
class GatheredShard final : public DenseShard {
 public:
  GatheredShard(const v1::Variable& variable, const v1::VariablePlan& layout, const Site& site);

  absl::Status Acquire() override;
  void Release() override;
  absl::Status AddGradient(at::Tensor gradient) override;

 private:
  const Pieces pieces_;
  bool is_whole_ = false;
};

// Sums the gradients of some replicas over all ranks, in one exchange.
class Bucket {
 public:
  // Moves the gradients into one buffer.
  explicit Bucket(std::span<DenseShard* const> replicas);

  // In the background, the sums are ready after Communicator::FinishSums.
  absl::Status Sum(const Site& site, bool in_background) const;

 private:
  at::Tensor buffer_;
  bool scattered_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_VARIABLES_DENSE_SHARD_H_
