#ifndef GRADMESH_WORKER_COMM_NCCL_LANE_H_
#define GRADMESH_WORKER_COMM_NCCL_LANE_H_

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "worker/comm/nccl/backlog.h"
#include "worker/comm/nccl/nccl_communicator.h"

namespace gradmesh::comm {

// The one stream on which all the NCCL communicators of a process run, since two that share a GPU
// can deadlock unless they take turns. It owns them, keeps NCCL's rules for non-blocking calls, and
// aborts them all at the first error, which every later call then returns. For one thread.
class Lane {
 public:
  static absl::StatusOr<std::shared_ptr<Lane>> Create(absl::Duration patience);

  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane();

  cudaStream_t stream() const { return stream_; }
  Traffic& traffic() { return traffic_; }

  absl::StatusOr<ncclComm_t> Open(const NcclId& id, int rank, int size);
  absl::Status Close(ncclComm_t comm);

  // Makes the NCCL calls of `post` as one group, after all the work that `after` has now. They are
  // on the lane's stream when this returns.
  absl::Status Run(ncclComm_t comm, Stream after, absl::FunctionRef<ncclResult_t()> post);
  // Makes `stream` wait for all that has been run.
  absl::Status Join(Stream stream);

  // These two poll, and watch for errors meanwhile.
  absl::Status Await(absl::FunctionRef<absl::StatusOr<bool>()> is_done);
  absl::Status AwaitIdle();

  // Returns the lane's first error, which is `status` unless there was one before.
  absl::Status AbortUnlessOk(const absl::Status& status);

 private:
  explicit Lane(absl::Duration patience) : patience_(patience) {}

  absl::Status Post(ncclComm_t comm, cudaStream_t after, absl::FunctionRef<ncclResult_t()> post);
  // Sees a call through that may have returned ncclInProgress.
  absl::Status Complete(ncclComm_t comm, ncclResult_t result);

  const absl::Duration patience_;
  cudaStream_t stream_ = nullptr;
  Backlog backlog_;
  // At the end of all that has been run. The backlog reuses it only in the next Run.
  cudaEvent_t last_ = nullptr;
  std::vector<ncclComm_t> comms_;
  absl::Status status_;
  Traffic traffic_;
};

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_NCCL_LANE_H_
