// Moves tokens between a padded tensor and a packed one; see common/compiler/rewrites/packing.cc.
#ifndef GRADMESH_WORKER_RANK_OPS_TOKEN_PACKING_H_
#define GRADMESH_WORKER_RANK_OPS_TOKEN_PACKING_H_

#include <array>
#include <cstdint>

#include "ATen/core/Tensor.h"

namespace gradmesh::rank {

// A padded tensor's elements form an array of `sizes`, which are [before, B, between, T, after], or
// with `positions_first` [before, T, between, B, after]. A packed tensor has 1 for B and the
// number of its tokens for T. Both functions work under autograd, and return five dimensions.
struct TokenPacking {
  at::Tensor Pack(const at::Tensor& padded) const;
  // The other tokens get zeros.
  at::Tensor Unpack(const at::Tensor& packed) const;

  // The numbers of the tokens, row * T + position, ascend.
  at::Tensor tokens;
  std::array<int64_t, 5> sizes;
  bool positions_first = false;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_TOKEN_PACKING_H_
