#ifndef GRADMESH_WORKER_RANK_PARAMETERS_REGULARIZATION_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_REGULARIZATION_H_

#include "worker/rank/parameters/shard.h"

namespace gradmesh::rank {

inline bool IsPenalized(const v1::Variable& variable) {
  return variable.l1() != 0 || variable.l2() != 0;
}

// Returns this rank's part of the L1 and L2 penalties of all trainable variables, as a float64
// scalar on the device. The parts of all ranks add up to the whole penalty.
at::Tensor RegularizationPenalty(const Device& device, const Shards& shards);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_REGULARIZATION_H_
