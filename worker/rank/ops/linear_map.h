#ifndef GRADMESH_WORKER_RANK_OPS_LINEAR_MAP_H_
#define GRADMESH_WORKER_RANK_OPS_LINEAR_MAP_H_

#include <functional>

#include "ATen/core/Tensor.h"
#include "worker/rank/exceptions.h"
#include "worker/rank/rank_context.h"

namespace gradmesh::rank {

using TensorMap = std::function<at::Tensor(const at::Tensor&)>;

// Makes a linear map of our own an autograd node, given its transpose. Both must return new
// tensors.
at::Tensor ApplyLinearMap(const at::Tensor& x, TensorMap map, TensorMap transpose);

// The sum over some ranks, as an autograd node.
at::Tensor SumOver(const RankContext& context, comm::Communicator& group, const at::Tensor& x);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_LINEAR_MAP_H_
