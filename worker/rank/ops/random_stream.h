#ifndef GRADMESH_WORKER_RANK_OPS_RANDOM_STREAM_H_
#define GRADMESH_WORKER_RANK_OPS_RANDOM_STREAM_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ATen/core/Tensor.h"
#include "common/base/box.h"
#include "worker/rank/ops/operator.h"

namespace gradmesh::rank {

// Gives a node's random numbers their key and their positions. Neither depends on the rank or the
// micro-batch, so every mesh draws the same numbers.
class RandomStream {
 public:
  // The tensors to come have their rows, and their sharded dimension, where `like` has its own.
  RandomStream(const Binding& binding, const v1::Value& like);

  // Returns the stream for tensors that have their rows in another dimension.
  RandomStream WithRowsIn(int dimension) const;

  uint64_t Key(const Pass& pass) const;

  // Returns where a tensor of this rank lies in the one that one rank would have for the whole
  // batch. With `block`, it returns where that part of the tensor lies.
  Runs GlobalPart(const Batch& batch, std::span<const int64_t> shape) const {
    return GlobalPart(batch, shape, Box::Whole(shape));
  }
  Runs GlobalPart(const Batch& batch, std::span<const int64_t> shape, Box block) const;

 private:
  int node_;
  std::optional<int> row_dimension_;
  const v1::Value* like_;
  Range part_;
};

// Drops elements of a tensor that is `part` of a global one. Applied to a gradient, it is its own
// backward pass.
struct DropoutMask {
  at::Tensor operator()(const at::Tensor& x) const;

  const Device& device;
  double rate;
  uint64_t key;
  Runs part;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_RANDOM_STREAM_H_
