#ifndef GRADMESH_WORKER_RANK_OPS_WIDENED_H_
#define GRADMESH_WORKER_RANK_OPS_WIDENED_H_

#include <vector>

#include "worker/rank/ops/operator.h"

namespace gradmesh::rank {

// Wraps an operator so that it runs on float32 copies of its 16-bit arguments, and gives its
// results `result_types`. Only the 16-bit arguments take memory until the backward pass; the copies
// are freed, and made again when it starts.
Operator Widened(Operator inner, std::vector<at::ScalarType> result_types);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_WIDENED_H_
