#include "worker/rank/device/host_memory.h"

#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>

#include "ATen/ops/from_blob.h"
#include "c10/core/CPUAllocator.h"
#include "common/base/box.h"
#include "common/base/text.h"

namespace gradmesh::rank {
namespace {

// Aligns within plain blocks of malloc. glibc's own aligned allocation cannot reuse the block that
// an equal request has freed, so a heap of activations would grow to several times their size.
class HostAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    auto* block = static_cast<unsigned char*>(std::malloc(bytes + kAlignment));
    if (block == nullptr) throw std::bad_alloc();
    unsigned char* data = block + (kAlignment - reinterpret_cast<uintptr_t>(block) % kAlignment);
    data[-1] = data - block;
    return {data, data, &Free, at::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &Free; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static constexpr size_t kAlignment = 64;

  static void Free(void* pointer) {
    if (auto* data = static_cast<unsigned char*>(pointer)) std::free(data - data[-1]);
  }
};

}  // namespace

void TuneHostAllocator() {
  static auto* const allocator = new HostAllocator;
  c10::SetCPUAllocator(allocator);
  // A step frees what the next allocates again. Handing it back to the system in between would
  // cost a page fault for every 4 kB.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
}

at::Tensor MappedZeros(at::IntArrayRef shape, at::ScalarType type) {
  const int64_t bytes = Product(shape) * static_cast<int64_t>(c10::elementSize(type));
  // The optimizer reads weights and their state at equal offsets. If all were aligned alike, they
  // would compete for the same cache sets.
  static std::atomic<int64_t> allocations = 0;
  const int64_t skew = allocations++ % 8 * (4096 + 1280);
  const int64_t mapped = CeilDiv(bytes + skew, kHugePageBytes) * kHugePageBytes;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  TORCH_CHECK(start != MAP_FAILED, "there is no memory for another ", FormatBytes(bytes),
              "; split the variable over more ranks and hosts, or make it smaller");
  madvise(start, mapped, MADV_HUGEPAGE);
  return at::from_blob(
      static_cast<char*>(start) + skew, shape, [start, mapped](void*) { munmap(start, mapped); },
      at::TensorOptions(type));
}

}  // namespace gradmesh::rank
