#ifndef GRADMESH_WORKER_RANK_DEVICE_GPU_H_
#define GRADMESH_WORKER_RANK_DEVICE_GPU_H_

#include <cstdint>
#include <memory>

#include "absl/time/time.h"
#include "c10/core/Device.h"
#include "worker/comm/communicator.h"
#include "worker/kernels/kernels.h"

namespace gradmesh::rank {

// What LibTorch does not offer for every kind of device alike. A program links one definition of
// Open: CUDA's, or one that says that the build has none.
class Gpu {
 public:
  struct Memory {
    int64_t total = 0;
    int64_t free = 0;
    // Of this process, now and at the most.
    int64_t tensors = 0;
    int64_t peak_tensors = 0;
  };

  // The first of CUDA_VISIBLE_DEVICES. An error says what is missing.
  static absl::StatusOr<std::unique_ptr<Gpu>> Open();

  virtual ~Gpu() = default;

  virtual c10::Device device() const = 0;
  virtual const kernels::Kernels& kernels() const = 0;
  // That of the calling thread.
  virtual Stream current_stream() const = 0;
  virtual Memory memory() const = 0;
  // Links the GPUs of all the ranks of `hosts`, which call this together.
  virtual absl::StatusOr<std::unique_ptr<comm::Communicator>> Connect(
      comm::Communicator& hosts, absl::Duration timeout) const = 0;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_DEVICE_GPU_H_
