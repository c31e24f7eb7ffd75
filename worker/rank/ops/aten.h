#ifndef GRADMESH_WORKER_RANK_OPS_ATEN_H_
#define GRADMESH_WORKER_RANK_OPS_ATEN_H_

#include "absl/status/statusor.h"
#include "worker/rank/ops/bound_arguments.h"
#include "worker/rank/ops/operator.h"

namespace gradmesh::rank {

// Finds the ATen operator of a node in LibTorch's dispatcher. Gives the constants among `arguments`
// the types of its schema, and appends the schema's defaults. Returns INVALID_ARGUMENT if there is
// no such operator, if it writes to its arguments, or if it takes other arguments.
absl::StatusOr<Operator> BindAten(const v1::Node& node, BoundArguments& arguments);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_ATEN_H_
