#include "tests/doubles/cuda/queue.h"

#include <malloc.h>

#include <cstring>

#include "absl/log/absl_check.h"

namespace gradmesh::doubles {
namespace {

// No x86-64 address has this bit without the one above it.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62;
constexpr size_t kAlignment = 256;

void* Flipped(const void* pointer) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(pointer) ^ kDeviceBit);
}

}  // namespace

void Queue::Add(std::function<void()> work) {
  AddUntilTrue([work = std::move(work)] {
    work();
    return true;
  });
}

void Queue::AddUntilTrue(std::function<bool()> work) {
  const absl::MutexLock lock(mutex_);
  work_.push_back(std::move(work));
  ++added_;
}

void Queue::WaitFor(Mark mark) {
  if (mark.queue != this) AddUntilTrue([mark] { return mark.Reach(); });
}

Queue::Mark Queue::End() {
  const absl::MutexLock lock(mutex_);
  return {this, added_};
}

void Queue::Synchronize() { ABSL_CHECK(End().Reach()) << "a blocking call would wait for ever"; }

bool Queue::RunTo(int64_t position) {
  for (; done_ < position; ++done_) {
    std::function<bool()> next;
    {
      const absl::MutexLock lock(mutex_);
      next = work_.front();
    }
    if (!next()) return false;
    const absl::MutexLock lock(mutex_);
    work_.pop_front();
  }
  return true;
}

void* AllocateOnDevice(size_t bytes) {
  void* host = std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
  std::memset(host, 0xff, bytes);
  return Flipped(host);
}

void FreeOnDevice(void* device) {
  void* host = HostAddress(device);
  explicit_bzero(host, malloc_usable_size(host));
  std::free(host);
}

void* HostAddress(const void* device) {
  if (device == nullptr) return nullptr;
  ABSL_CHECK(reinterpret_cast<uintptr_t>(device) & kDeviceBit) << "the GPU was given host memory";
  return Flipped(device);
}

}  // namespace gradmesh::doubles
