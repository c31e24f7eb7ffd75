#include "ATen/Context.h"
#include "c10/cuda/CUDACachingAllocator.h"
#include "c10/cuda/CUDAStream.h"
#include "common/base/status.h"
#include "worker/comm/nccl/nccl_communicator.h"
#include "worker/kernels/cuda/cuda_kernels.h"
#include "worker/rank/device/gpu.h"

namespace gradmesh::rank {
namespace {

constexpr int kOldestMajorVersion = 8;

class CudaGpu final : public Gpu {
 public:
  c10::Device device() const override { return {c10::kCUDA, 0}; }
  const kernels::Kernels& kernels() const override { return kernels::CudaKernels(); }
  Stream current_stream() const override { return {c10::cuda::getCurrentCUDAStream(0).stream()}; }

  Memory memory() const override {
    size_t free = 0;
    size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    const auto tensors = c10::cuda::CUDACachingAllocator::getDeviceStats(0).allocated_bytes[0];
    return {static_cast<int64_t>(total), static_cast<int64_t>(free), tensors.current, tensors.peak};
  }

  // The operations of one multiprocessor in a cycle follow from its compute capability.
  Peak peak() const override {
    const auto attribute = [](cudaDeviceAttr name) {
      int value = 0;
      C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, name, 0));
      return value;
    };
    const double cycles =
        1e3 * attribute(cudaDevAttrClockRate) * attribute(cudaDevAttrMultiProcessorCount);
    const int major = attribute(cudaDevAttrComputeCapabilityMajor);
    if (major == 8 && attribute(cudaDevAttrComputeCapabilityMinor) == 0) {
      return {128 * cycles, 2048 * cycles};
    }
    return {256 * cycles, (major == 9 ? 4096 : major == 10 ? 8192 : 1024) * cycles};
  }

  absl::StatusOr<std::unique_ptr<comm::Communicator>> Connect(
      comm::Communicator& hosts, absl::Duration timeout) const override {
    return comm::StartNccl(hosts, timeout);
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<Gpu>> Gpu::Open() {
  // cuBLAS is deterministic only with this setting, which it reads when it starts.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
  cudaDeviceProp properties = {};
  if (const cudaError_t code = cudaGetDeviceProperties(&properties, 0); code != cudaSuccess) {
    return absl::FailedPreconditionError(
        absl::StrCat("CUDA ", CUDART_VERSION / 1000, " cannot start: ", cudaGetErrorString(code)));
  }
  if (properties.major < kOldestMajorVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the ", properties.name, " has compute capability ", properties.major, ".",
        properties.minor, ", and gradmesh needs ", kOldestMajorVersion, ".0 or later"));
  }
  at::globalContext().lazyInitDevice(c10::kCUDA);
  C10_CUDA_CHECK(cudaSetDevice(0));
  return std::make_unique<CudaGpu>();
}

}  // namespace gradmesh::rank
