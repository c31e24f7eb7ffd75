#ifndef GRADMESH_WORKER_RANK_OPS_LINEAR_MAP_H_
#define GRADMESH_WORKER_RANK_OPS_LINEAR_MAP_H_

#include <functional>

#include "ATen/core/Tensor.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/rank_context.h"

namespace gradmesh::rank {

using TensorMap = std::function<at::Tensor(const at::Tensor&)>;

// Applies a linear map that autograd does not know, such as a collective. Its transpose is its
// backward pass. Both functions must return new tensors.
at::Tensor ApplyLinearMap(const at::Tensor& x, const TensorMap& map, TensorMap transpose);

// All-reduces `x` over `group`, and its gradient in the backward pass.
at::Tensor SumOver(const RankContext& context, comm::Communicator& group, const at::Tensor& x);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_LINEAR_MAP_H_
