#include "worker/rank/device/host_memory.h"

#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>

#include <cstdint>
#include <utility>
#include <vector>
#include "ATen/ops/from_blob.h"
#include "absl/synchronization/mutex.h"
#include "c10/core/CPUAllocator.h"
#include "common/base/box.h"
#include "common/base/text.h"

namespace gradmesh::rank {
namespace {

// From this size on, malloc would map a block anew at each request.
constexpr size_t kLeastMappedBytes = 32 << 20;

// Maps large blocks, and gives them the pages of those that were freed. A step would otherwise
// spend much of its time on page faults. Pages move between addresses, so unlike a heap this never
// holds more than was in use at once.
class PagePool {
 public:
  // Returns null if there is no memory.
  unsigned char* Map(size_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    madvise(start, bytes, MADV_HUGEPAGE);
    auto* const block = static_cast<unsigned char*>(start);
    const absl::MutexLock lock(mutex_);
    for (size_t at = 0; at + kPieceBytes <= bytes && !pieces_.empty(); at += kPieceBytes) {
      const int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
      if (mremap(pieces_.back(), kPieceBytes, kPieceBytes, flags, block + at) == MAP_FAILED) {
        munmap(block, bytes);
        return nullptr;
      }
      pieces_.pop_back();
    }
    return block;
  }

  void Free(unsigned char* block, size_t bytes) {
    const size_t rest = bytes % kPieceBytes;
    if (rest > 0) munmap(block + bytes - rest, rest);
    const absl::MutexLock lock(mutex_);
    for (size_t end = bytes - rest; end > 0; end -= kPieceBytes) {
      pieces_.push_back(block + end - kPieceBytes);
    }
  }

  void Drain() {
    const absl::MutexLock lock(mutex_);
    for (unsigned char* piece : std::exchange(pieces_, {})) munmap(piece, kPieceBytes);
  }

 private:
  static constexpr size_t kPieceBytes = 8 << 20;

  absl::Mutex mutex_;
  std::vector<unsigned char*> pieces_ ABSL_GUARDED_BY(mutex_);
};

PagePool& Pool() {
  static auto* const pool = new PagePool;
  return *pool;
}

// Aligns within plain blocks of malloc. glibc's own aligned allocation cannot reuse the block that
// an equal request has freed, so a heap of activations would grow to several times their size.
class HostAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes > PTRDIFF_MAX) throw std::bad_alloc();
    const size_t room = bytes + sizeof(Header) + kAlignment;
    const size_t mapped =
        room < kLeastMappedBytes ? 0 : (room / kHugePageBytes + 1) * kHugePageBytes;
    const auto take = [&] {
      return mapped > 0 ? Pool().Map(mapped) : static_cast<unsigned char*>(std::malloc(room));
    };
    unsigned char* block = take();
    if (block == nullptr) {
      ReleaseIdleMemory();
      block = take();
    }
    if (block == nullptr) throw std::bad_alloc();
    unsigned char* data = block + sizeof(Header);
    data += -reinterpret_cast<uintptr_t>(data) % kAlignment;
    reinterpret_cast<Header*>(data)[-1] = {block, mapped};
    return {data, data, &Free, at::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &Free; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static constexpr size_t kAlignment = 64;

  struct Header {
    unsigned char* block;
    // This is 0 for a block of malloc.
    size_t mapped_bytes;
  };

  static void Free(void* data) {
    if (data == nullptr) return;
    const Header header = static_cast<Header*>(data)[-1];
    if (header.mapped_bytes > 0) {
      Pool().Free(header.block, header.mapped_bytes);
    } else {
      std::free(header.block);
    }
  }
};

}  // namespace

void TuneHostAllocator() {
  static auto* const allocator = new HostAllocator;
  c10::SetCPUAllocator(allocator);
  // A step frees what the next allocates again. Handing it back to the system in between would
  // cost a page fault for every 4 kB.
  mallopt(M_MMAP_THRESHOLD, kLeastMappedBytes);
  mallopt(M_TRIM_THRESHOLD, -1);
}

void ReleaseIdleMemory() {
  Pool().Drain();
  malloc_trim(0);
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
