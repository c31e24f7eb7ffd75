#ifndef GRADMESH_WORKER_COMM_NCCL_NCCL_STREAM_H_
#define GRADMESH_WORKER_COMM_NCCL_NCCL_STREAM_H_

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "worker/comm/nccl/nccl_communicator.h"
#include "worker/comm/nccl/pending_collectives.h"

namespace gradmesh::comm {

// The one CUDA stream on which all the NCCL communicators of a process run, since two that share a
// GPU can deadlock unless they take turns. Use it from one thread.
//
// The communicators are blocking, because a non-blocking one starts a thread for each collective.
// NCCL cannot abort those safely, so after the first error this class makes no further call to NCCL
// and returns that error from every method. Only the end of the process then frees the GPU.
class NcclStream {
 public:
  static absl::StatusOr<std::shared_ptr<NcclStream>> Create(absl::Duration timeout);

  NcclStream(const NcclStream&) = delete;
  NcclStream& operator=(const NcclStream&) = delete;
  ~NcclStream();

  cudaStream_t stream() const { return stream_; }
  Traffic& traffic() { return traffic_; }

  absl::StatusOr<ncclComm_t> Open(const NcclId& id, int rank, int size);
  // The ranks of `parent` that give the same `group` form a communicator, in their present order.
  absl::StatusOr<ncclComm_t> Split(ncclComm_t parent, int group);
  absl::Status Close(ncclComm_t comm);

  // Enqueues the NCCL calls of `post` as one group, to run after all the work that `after` has now.
  // They are on this stream when Run returns.
  absl::Status Run(Stream after, absl::FunctionRef<ncclResult_t()> post);
  // Makes `stream` wait for all that Run has enqueued.
  absl::Status Join(Stream stream);

  // Polls `is_done` until the timeout, and watches for NCCL's errors meanwhile.
  absl::Status Await(absl::FunctionRef<absl::StatusOr<bool>()> is_done);

  // Makes calls to NCCL, which may block until the other ranks make theirs. CommProgress shows that
  // as a wait, so that the coordinator can end a hang.
  absl::Status Call(absl::FunctionRef<ncclResult_t()> calls);

 private:
  explicit NcclStream(absl::Duration timeout) : timeout_(timeout) {}

  absl::Status AwaitIdle();
  absl::Status Post(cudaStream_t after, absl::FunctionRef<ncclResult_t()> post);
  absl::Status CheckNccl(ncclResult_t result) const;
  // Records `status` unless an error came before, and returns the first error.
  absl::Status KeepFirstError(const absl::Status& status);

  const absl::Duration timeout_;
  cudaStream_t stream_ = nullptr;
  PendingCollectives pending_;
  // This event follows all that Run has enqueued. `pending_` reuses it no earlier than in the next
  // Run.
  cudaEvent_t last_ = nullptr;
  std::vector<ncclComm_t> comms_;
  absl::Status status_;
  Traffic traffic_;
};

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_NCCL_NCCL_STREAM_H_
