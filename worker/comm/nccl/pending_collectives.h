#ifndef GRADMESH_WORKER_COMM_NCCL_PENDING_COLLECTIVES_H_
#define GRADMESH_WORKER_COMM_NCCL_PENDING_COLLECTIVES_H_

#include <cuda_runtime_api.h>

#include <deque>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/comm/comm_progress.h"

namespace gradmesh::comm {

// Turns a CUDA error code into UNAVAILABLE.
absl::Status CheckCuda(cudaError_t code, std::string_view call);

// Tracks, with CUDA events, the collectives that a GPU has been given and has not finished. It
// tells the process's CommProgress whether the GPU is waiting in the first of them, or is still
// computing that one's input.
class PendingCollectives {
 public:
  PendingCollectives();
  PendingCollectives(const PendingCollectives&) = delete;
  PendingCollectives& operator=(const PendingCollectives&) = delete;
  ~PendingCollectives();

  // Records an event at the current end of a stream. Hand it back through Add, so that it can be
  // reused.
  absl::StatusOr<cudaEvent_t> Mark(cudaStream_t stream);
  void Add(cudaEvent_t can_begin, cudaEvent_t has_ended);

 private:
  struct Exchange {
    cudaEvent_t can_begin;
    cudaEvent_t has_ended;
  };

  void DropEnded() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::deque<Exchange> exchanges_ ABSL_GUARDED_BY(mutex_);
  std::vector<cudaEvent_t> spare_ ABSL_GUARDED_BY(mutex_);
  std::vector<cudaEvent_t> all_;
};

}  // namespace gradmesh::comm

#endif  // GRADMESH_WORKER_COMM_NCCL_PENDING_COLLECTIVES_H_
