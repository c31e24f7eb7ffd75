#ifndef GRADMESH_WORKER_COMM_NCCL_NCCL_COMMUNICATOR_H_
#define GRADMESH_WORKER_COMM_NCCL_NCCL_COMMUNICATOR_H_

#include <array>
#include <memory>

#include "absl/time/time.h"
#include "worker/comm/communicator.h"

// Communicators on the memory of the current GPU. Their calls put work on a stream and return, but
// one that needs a new connection first blocks until its peers make the same call.
//
// After any error, or an Await that outlasts `timeout`, a communicator and all that were split from
// it keep returning that error. Nothing is aborted, and destroying a communicator that was not
// closed frees nothing of NCCL's. Its kernels may then never end, so the process must report the
// error and exit without waiting for the GPU.
namespace gradmesh::comm {

// An ncclUniqueId, which names the rendezvous. The process that made the id must stay alive to
// serve it.
using NcclId = std::array<char, 128>;

absl::StatusOr<NcclId> NewNcclId();

absl::StatusOr<std::unique_ptr<Communicator>> StartNccl(const NcclId& id, int rank, int size,
                                                        absl::Duration timeout);

// Starts NCCL among the ranks of `hosts`, which works on host memory and carries the id. It refuses
// ranks whose versions of NCCL differ.
absl::StatusOr<std::unique_ptr<Communicator>> StartNccl(Communicator& hosts,
                                                        absl::Duration timeout);

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_NCCL_NCCL_COMMUNICATOR_H_
