#ifndef GRADMESH_WORKER_COMM_NCCL_NCCL_COMMUNICATOR_H_
#define GRADMESH_WORKER_COMM_NCCL_NCCL_COMMUNICATOR_H_

#include <array>
#include <memory>

#include "absl/time/time.h"
#include "worker/comm/communicator.h"

// Communicators on the memory of the current GPU. Their calls put work on a stream and return.
//
// Any error, and any wait that outlasts `patience`, aborts a communicator with all that were split
// from it. So does destroying one that was not closed.
namespace gradmesh::comm {

// Names a meeting point, which stays open in the process that made the id.
using NcclId = std::array<char, 128>;

absl::StatusOr<NcclId> NewNcclId();

absl::StatusOr<std::unique_ptr<Communicator>> StartNccl(const NcclId& id, int rank, int size,
                                                        absl::Duration patience);

// With the ranks of `hosts`, which works on host memory and carries the id.
absl::StatusOr<std::unique_ptr<Communicator>> StartNccl(Communicator& hosts,
                                                        absl::Duration patience);

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_NCCL_NCCL_COMMUNICATOR_H_
