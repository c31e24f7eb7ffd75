#ifndef GRADMESH_WORKER_COMM_MPI_MPI_COMMUNICATOR_H_
#define GRADMESH_WORKER_COMM_MPI_MPI_COMMUNICATOR_H_

#include <memory>

#include "absl/status/statusor.h"
#include "worker/comm/communicator.h"

namespace gradmesh::comm {

// Starts MPI, which a process can do only once, and returns the communicator of all ranks. That
// works on host memory, and adds in the order of the ranks.
absl::StatusOr<std::unique_ptr<Communicator>> StartMpi();

// Finalizes MPI. This waits for all ranks, so a rank that has failed must not call it.
void StopMpi();

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_MPI_MPI_COMMUNICATOR_H_
