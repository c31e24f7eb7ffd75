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

// A point in one of a device's streams. Null on the CPU, where nothing is ever pending.
using DeviceEvent = std::shared_ptr<const c10::Event>;

// A copy on its way to the host.
struct Download {
  at::Tensor host;
  DeviceEvent done;
};

// Where a rank computes. No call waits for the device.
class Device {
 public:
  // What a job asks of a GPU's arithmetic, in the fields of `train` with these names.
  struct Numerics {
    bool tf32;
    bool deterministic;
  };

  static Device Cpu(int threads);
  // Call it on the thread that will compute. `gpu` must outlive it.
  static Device On(const Gpu& gpu, int threads, Numerics numerics);

  // Null on the CPU.
  const Gpu* gpu() const { return gpu_; }
  const kernels::Kernels& kernels() const { return gpu_ ? gpu_->kernels() : kernels::CpuKernels(); }
  Stream stream() const { return gpu_ ? gpu_->current_stream() : Stream(); }
  at::TensorOptions options(at::ScalarType type = at::kFloat) const {
    return at::TensorOptions(gpu_ ? gpu_->device() : at::kCPU).dtype(type);
  }

  // Whether it has instructions for matrix products of a 16-bit type.
  bool Multiplies(at::ScalarType type) const;
  // Chooses cuDNN's arithmetic for the next pass, forward or backward, of a recurrent layer.
  void PrepareRecurrence(at::ScalarType type) const;
  // Chooses whether the next attention may be cuDNN's.
  void PrepareAttention(bool is_masked) const;
  // Throws if a kernel has failed. The error of a GPU stays for the rest of the process.
  void CheckForFault() const;

  at::Tensor Empty(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const;
  at::Tensor Zeros(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const;
  // Zeros for a variable or a slot, placed for long sweeps and scattered access.
  at::Tensor PersistentZeros(at::IntArrayRef shape, at::ScalarType type = at::kFloat) const;

  // Host memory that Upload need not copy first.
  at::Tensor HostBuffer(at::IntArrayRef shape, at::ScalarType type) const;
  at::Tensor Upload(const at::Tensor& host) const;
  // Takes over the vector's memory where it can.
  at::Tensor Upload(std::vector<int64_t> values) const;
  at::Tensor Upload(std::vector<float> values) const;

  // The uploads that `upload` makes go on a stream of their own, beside the computing, which must
  // WaitFor the result before it uses them. Any thread may call this.
  DeviceEvent Stage(absl::FunctionRef<void()> upload) const;
  void WaitFor(const DeviceEvent& event) const;

  // RankContext::Await completes it. On the CPU it is `tensor` itself.
  Download StartDownload(const at::Tensor& tensor) const;
  // Always a copy, into `host`, which it replaces if that does not fit.
  Download StartCopy(const at::Tensor& tensor, at::Tensor& host) const;

 private:
  Device() = default;

  const Gpu* gpu_ = nullptr;
  bool tf32_ = false;
  std::optional<c10::Stream> compute_stream_;
  std::optional<c10::Stream> copy_stream_;
};

// Null for a tensor that is not defined.
template <typename T>
T* DataOf(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<T>() : nullptr;
}

// The same values, contiguous and shared with no other tensor. It copies only if it must.
at::Tensor Own(at::Tensor tensor);

// A tensor, with all its views and all that autograd has saved of it, can give up its memory for a
// while, and then get some back that holds anything.
void GiveUpMemory(const at::Tensor& tensor);
void RegainMemory(const at::Tensor& tensor);

inline bool Has16Bits(at::ScalarType type) { return type == at::kBFloat16 || type == at::kHalf; }

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_DEVICE_DEVICE_H_
