#ifndef GRADMESH_WORKER_RANK_OPS_DETERMINISTIC_FORMS_H_
#define GRADMESH_WORKER_RANK_OPS_DETERMINISTIC_FORMS_H_

#include "worker/rank/device/device.h"

namespace gradmesh::rank {

// Some CUDA kernels that allowed operators reach give results that depend on timing, and most of
// those throw in deterministic mode. This function puts deterministic kernels in their place, for
// the rest of the process and only on the GPU of `device`. A few of these run on the host.
void RegisterDeterministicForms(const Device& device);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_OPS_DETERMINISTIC_FORMS_H_
