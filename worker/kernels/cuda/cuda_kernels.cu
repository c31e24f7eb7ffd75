// Launches the kernels of worker/kernels/grid on CUDA. No other part of them depends on CUDA's
// runtime.

#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "worker/kernels/cuda/cuda_kernels.h"
#include "worker/kernels/grid/grid_kernels.h"

namespace gradmesh::kernels {
namespace {

void ThrowIfFailed(cudaError_t code, const char* what) {
  if (code == cudaSuccess) return;
  throw std::runtime_error(std::string(what) + " failed: " + cudaGetErrorString(code));
}

template <typename Shared>
struct CudaBlock {
  __device__ int64_t index() const { return blockIdx.x; }
  __device__ Shared& shared() const { return memory; }

  template <typename Work>
  __device__ __forceinline__ void Each(Work work) const {
    work(static_cast<int>(threadIdx.x));
    __syncthreads();
  }

  Shared& memory;
};

// Without __grid_constant__, each thread would copy all the targets to pick one of them.
template <typename Kernel>
__global__ void __launch_bounds__(grid::kThreads) Run(const __grid_constant__ Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  kernel(CudaBlock<typename Kernel::Shared>{shared});
}

class CudaLauncher {
 public:
  template <typename Kernel>
  void Launch(Stream stream, int64_t blocks, const Kernel& kernel) {
    if (blocks > INT32_MAX) throw std::runtime_error("an array is too large for one CUDA launch");
    Run<<<blocks, grid::kThreads, 0, static_cast<cudaStream_t>(stream.handle)>>>(kernel);
    ThrowIfFailed(cudaGetLastError(), "launching a CUDA kernel");
  }

  grid::Sums* Scratch(Stream stream) {
    const std::lock_guard lock(mutex_);
    grid::Sums*& scratch = scratch_[stream.handle];
    if (scratch == nullptr) {
      ThrowIfFailed(cudaMalloc(&scratch, grid::kScratchSums * sizeof *scratch), "cudaMalloc");
    }
    return scratch;
  }

 private:
  std::mutex mutex_;
  std::map<void*, grid::Sums*> scratch_;
};

}  // namespace

const Kernels& CudaKernels() {
  static const Kernels* const kernels = new grid::GridKernels<CudaLauncher>;
  return *kernels;
}

}  // namespace gradmesh::kernels
