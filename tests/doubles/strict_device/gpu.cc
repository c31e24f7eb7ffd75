// Gives a rank the doubles as its GPU. STRICT_DEVICE_BYTES is how much memory that has.

#include "worker/rank/device/gpu.h"

#include <cstdlib>
#include <iostream>

#include "tests/doubles/strict_device/strict_device.h"
#include "worker/comm/nccl/nccl_communicator.h"
#include "worker/kernels/cuda/cuda_kernels.h"

namespace gradmesh::rank {
namespace {

namespace strict = doubles::strict;

class GpuDouble final : public Gpu {
 public:
  ~GpuDouble() override {
    const strict::Counts& counts = strict::counts();
    std::cerr << "strict device: copies_to_host=" << counts.copies_to_host
              << " waits=" << counts.waits << " staged_copies=" << counts.staged_copies
              << " unrepeatable_kernels=" << counts.unrepeatable_kernels
              << " sorted_keys=" << counts.sorted_keys << '\n';
  }

  c10::Device device() const override { return strict::kDevice; }
  const kernels::Kernels& kernels() const override { return kernels::CudaKernels(); }
  Stream current_stream() const override { return {&strict::CurrentQueue()}; }

  Memory memory() const override {
    const strict::Counts& counts = strict::counts();
    return {counts.capacity, counts.capacity - counts.bytes, counts.bytes, counts.peak_bytes};
  }

  Peak peak() const override { return {1e12, 16e12}; }

  absl::StatusOr<std::unique_ptr<comm::Communicator>> Connect(
      comm::Communicator& hosts, absl::Duration timeout) const override {
    return comm::StartNccl(hosts, timeout);
  }
};

}  // namespace

absl::StatusOr<std::unique_ptr<Gpu>> Gpu::Open() {
  if (const char* bytes = std::getenv("STRICT_DEVICE_BYTES")) {
    strict::counts().capacity = std::stoll(bytes);
  }
  strict::Register();
  return std::make_unique<GpuDouble>();
}

}  // namespace gradmesh::rank
