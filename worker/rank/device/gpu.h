#ifndef GRADMESH_WORKER_RANK_DEVICE_GPU_H_
#define GRADMESH_WORKER_RANK_DEVICE_GPU_H_

#include <cstdint>
#include <memory>

#include "absl/time/time.h"
#include "c10/core/Device.h"
#include "worker/comm/communicator.h"
#include "worker/kernels/kernels.h"

namespace gradmesh::rank {

// The parts of a GPU that LibTorch has no device-independent interface for. All that is particular
// to CUDA is behind this class. A program links one definition of Open: CUDA's (cuda_gpu.cc), one
// that always fails (no_gpu.cc), or a test double.
class Gpu {
 public:
  // All sizes are in bytes.
  struct Memory {
    int64_t total = 0;
    int64_t free = 0;
    // These two count this process's tensors, now and at their peak.
    int64_t tensors = 0;
    int64_t peak_tensors = 0;
  };

  // These are dense floating-point operations a second. Those of the tensor cores are in 16 bits.
  struct Peak {
    double float32 = 0;
    double tensor_cores = 0;
  };

  // Opens the first GPU in CUDA_VISIBLE_DEVICES. An error says what is missing.
  static absl::StatusOr<std::unique_ptr<Gpu>> Open();

  virtual ~Gpu() = default;

  virtual c10::Device device() const = 0;
  virtual const kernels::Kernels& kernels() const = 0;
  // Returns the calling thread's current stream.
  virtual Stream current_stream() const = 0;
  virtual Memory memory() const = 0;
  virtual Peak peak() const = 0;
  // Creates a communicator over the GPUs of all the ranks of `hosts`, which must call this
  // together.
  virtual absl::StatusOr<std::unique_ptr<comm::Communicator>> Connect(
      comm::Communicator& hosts, absl::Duration timeout) const = 0;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_DEVICE_GPU_H_
