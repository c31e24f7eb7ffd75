#ifndef GRADMESH_WORKER_RANK_OPS_LABELS_H_
#define GRADMESH_WORKER_RANK_OPS_LABELS_H_

#include <cstdint>

#include "ATen/core/Tensor.h"
#include "absl/status/status.h"

namespace gradmesh::rank {

// Returns INVALID_ARGUMENT if a label is no class. Labels that an exported model computes could not
// be checked before the first step. On a GPU they are not checked here either, since the host would
// have to wait for them.
absl::Status CheckLabels(const at::Tensor& labels, int64_t classes);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_LABELS_H_
