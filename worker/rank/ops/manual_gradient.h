#ifndef GRADMESH_WORKER_RANK_OPS_MANUAL_GRADIENT_H_
#define GRADMESH_WORKER_RANK_OPS_MANUAL_GRADIENT_H_

#include <functional>
#include <vector>

#include "ATen/core/Tensor.h"

namespace gradmesh::rank {

using Tensors = std::vector<at::Tensor>;

// Takes the gradients of a kernel's results, and returns those of its inputs. An undefined tensor
// counts as zero.
using BackwardPass = std::function<Tensors(const Tensors&)>;

// Tells autograd how `results`, which were computed without it, follow from `inputs`. An input may
// be undefined. `backward` runs at most once, and what it has captured is freed then. It must
// capture only detached tensors. Among several results, one that no gradient reaches gets an
// undefined tensor.
Tensors WithGradient(const Tensors& inputs, Tensors results, BackwardPass backward);

// Returns a backward pass that only hands over gradients which the forward pass has computed.
BackwardPass Known(Tensors gradients);

// Returns whether the backward pass will ask for the gradient of a tensor, which may be undefined.
bool NeedsGradient(const at::Tensor& tensor);

// Returns a tensor's values without its history, or an undefined tensor for one.
inline at::Tensor Detached(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.variable_data() : tensor;
}

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_MANUAL_GRADIENT_H_
