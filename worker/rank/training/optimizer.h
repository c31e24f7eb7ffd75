#ifndef GRADMESH_WORKER_RANK_TRAINING_OPTIMIZER_H_
#define GRADMESH_WORKER_RANK_TRAINING_OPTIMIZER_H_

#include <cstdint>
#include <vector>

#include "gradmesh/v1/job.pb.h"
#include "worker/rank/variables/shard.h"

namespace gradmesh::rank {

// Updates the trainable shards of one rank, and owns their slots.
class Optimizer {
 public:
  Optimizer(const v1::OptimizerSpec& spec, const Site& site, const Shards& shards);

  // Takes the gradients of step `step`, counted from 1, and applies them. All ranks must call this
  // together. Returns this rank's part of the penalties before the update, as a float64 scalar.
  absl::StatusOr<at::Tensor> Step(int64_t step);

  // This rank's part of the penalties of all weights as they are now.
  at::Tensor Penalty() const;

 private:
  struct Entry {
    Shard* shard;
    std::vector<at::Tensor> slots;
  };

  kernels::UpdateTarget TargetOf(const Entry& entry, const Gradient& gradient) const;

  const v1::OptimizerSpec& spec_;
  const Device& device_;
  std::vector<Entry> entries_;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_TRAINING_OPTIMIZER_H_
