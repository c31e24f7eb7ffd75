#ifndef GRADMESH_WORKER_RANK_DEVICE_DEVICE_H_
#define GRADMESH_WORKER_RANK_DEVICE_DEVICE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/functional/function_ref.h"
#include "c10/core/Event.h"
#include "gradmesh/v1/program.pb.h"
#include "worker/rank/device/gpu.h"

namespace gradmesh::rank {

at::ScalarType ToScalarType(v1::DataType type);

// An event in one of a device's streams. It is null on the CPU, where nothing is ever pending.
using DeviceEvent = std::shared_ptr<const c10::Event>;

// An asynchronous copy to the host. `host` may be read only after RankContext::Await.
struct Download {
  at::Tensor host;
  DeviceEvent done;
};

// The CPU or GPU on which a rank computes: its kernels, streams, allocations and copies. No method
// waits for the GPU. Failures are thrown, as in LibTorch; see exceptions.h.
class Device {
 public:
  // The job's `train.tf32` and `train.deterministic`, which apply to a GPU.
  struct Numerics {
    bool tf32;
    bool deterministic;
  };

  static Device Cpu(int threads);
  // Sets up `gpu`, which must outlive the result. Call this on the thread that will compute, since
  // it takes that thread's current stream.
  static Device On(const Gpu& gpu, int threads, Numerics numerics);

  // Returns null on the CPU.
  const Gpu* gpu() const { return gpu_; }
  const kernels::Kernels& kernels() const { return gpu_ ? gpu_->kernels() : kernels::CpuKernels(); }
  Stream stream() const { return gpu_ ? gpu_->current_stream() : Stream(); }
  at::TensorOptions options(at::ScalarType type = at::kFloat) const {
    return at::TensorOptions(gpu_ ? gpu_->device() : at::kCPU).dtype(type);
  }

  // Returns whether the hardware has instructions for matrix products of this 16-bit type.
  bool Multiplies(at::ScalarType type) const;
  // Returns the floating-point operations that the device's matrix products of this type can reach
  // in a second. On a CPU it measures one core for a millisecond, and counts all of the rank's
  // threads.
  double PeakFlops(at::ScalarType type) const;
  // Chooses between TF32 and full float32 in cuDNN, for a recurrent layer's next forward or
  // backward pass.
  void PrepareRecurrence(at::ScalarType type) const;
  // Chooses whether the next attention may run on cuDNN.
  void PrepareAttention(bool is_masked) const;
  // Throws if a kernel has failed. The error of a GPU stays for the rest of the process.
  void CheckForFault() const;

  at::Tensor Empty(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const;
  at::Tensor Zeros(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const;
  // Returns zeros for a tensor that lasts the whole run, such as weights or optimizer state. On a
  // CPU, a large one gets huge pages, which speed up both long passes and scattered access.
  at::Tensor PersistentZeros(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const;

  // Returns uninitialized host memory. With a GPU it is pinned, so that Upload need not copy it
  // first.
  at::Tensor HostBuffer(at::IntArrayRef shape, at::ScalarType type) const;
  // Starts a copy to the device. On the CPU it returns `host` itself.
  at::Tensor Upload(const at::Tensor& host) const;
  // These overloads take over the vector's memory where they can.
  at::Tensor Upload(std::vector<int64_t> values) const;
  at::Tensor Upload(std::vector<float> values) const;

  // Runs `upload` with the copy stream as the current stream, so that its uploads overlap with
  // computing. Pass the result to WaitFor before the uploaded tensors are used. Any thread may call
  // this.
  DeviceEvent Stage(absl::FunctionRef<void()> upload) const;
  // Other threads that `upload` starts must make this their current stream.
  std::optional<c10::Stream> copy_stream() const { return copy_stream_; }
  // Makes the compute stream, not the host, wait for the event.
  void WaitFor(const DeviceEvent& event) const;

  // Starts a copy to the host. On the CPU nothing is copied, and the result holds `tensor` itself.
  Download StartDownload(const at::Tensor& tensor) const;
  // Starts a copy into `host`, also on the CPU. `host` is reallocated if its shape or type differs.
  Download StartCopy(const at::Tensor& tensor, at::Tensor& host) const;

 private:
  Device() = default;

  const Gpu* gpu_ = nullptr;
  bool tf32_ = false;
  std::optional<c10::Stream> compute_stream_;
  std::optional<c10::Stream> copy_stream_;
};

// Returns the tensor's data, or null for an undefined tensor.
template <typename T>
T* DataOf(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<T>() : nullptr;
}

// Returns the same values in contiguous memory that no other tensor shares, copying only if it
// must.
at::Tensor Own(at::Tensor tensor);

// GiveUpMemory frees a tensor's storage while its views, and what autograd has saved of it, stay
// valid objects. RegainMemory gives them all new, uninitialized memory. FSDP and mixed precision
// use this between the forward and the backward pass.
void GiveUpMemory(const at::Tensor& tensor);
void RegainMemory(const at::Tensor& tensor);

inline bool Has16Bits(at::ScalarType type) { return type == at::kBFloat16 || type == at::kHalf; }

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_DEVICE_DEVICE_H_
