// The strict device's streams, events and allocators.

#include <array>
#include <map>
#include <set>

#include "ATen/Context.h"
#include "ATen/detail/PrivateUse1HooksInterface.h"
#include "c10/core/impl/DeviceGuardImplInterface.h"
#include "tests/doubles/cuda/failed_assertion.h"
#include "tests/doubles/strict_device/strict_device.h"

namespace gradmesh::doubles::strict {
namespace {

constexpr int kMostStreams = 16;

Queue& QueueOf(c10::StreamId stream) {
  static auto& queues = *new std::array<Queue, kMostStreams>;
  return queues.at(stream);
}

std::atomic<int> streams_made = 1;
thread_local c10::StreamId current_stream = 0;

c10::Stream StreamOf(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

struct Block {
  void* memory;
  int64_t bytes;
  // The block may be used on the stream that allocated it, and on those that were recorded.
  std::set<c10::StreamId> streams;
};

// As with CUDA's caching allocator, a block lives until each of its streams has passed its end.
void FreeBlock(void* context) {
  // That allocator calls CUDA only for some blocks, so not every free fails.
  if (FailedAssertion::IsFirstSeenBy("free")) CheckAssertion("free");
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  counts().bytes -= block->bytes;
  const std::shared_ptr<void> memory(block->memory, FreeOnDevice);
  for (const c10::StreamId stream : block->streams) {
    if (!QueueOf(stream).End().HasPassed()) QueueOf(stream).Add([memory] {});
  }
}

class DeviceAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, kDevice};
    const auto bytes = static_cast<int64_t>(size);
    TORCH_CHECK_WITH(OutOfMemoryError, counts().bytes + bytes <= counts().capacity,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes. GPU 0 is a double.");
    counts().peak_bytes = std::max<int64_t>(counts().peak_bytes, counts().bytes += bytes);
    auto* block = new Block{AllocateOnDevice(size), bytes, {current_stream}};
    return {block->memory, block, FreeBlock, kDevice};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(OnHost(to), OnHost(from), bytes);
  }
};

struct Pinned {
  static Pinned& Get() {
    static auto& pinned = *new Pinned;
    return pinned;
  }

  absl::Mutex mutex;
  std::set<const void*> blocks ABSL_GUARDED_BY(mutex);
};

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::memset(std::malloc(bytes + 1), 0xff, bytes);
    Pinned& pinned = Pinned::Get();
    const absl::MutexLock lock(pinned.mutex);
    pinned.blocks.insert(data);
    return {data, data, Free, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void Free(void* data) {
    Pinned& pinned = Pinned::Get();
    const absl::MutexLock lock(pinned.mutex);
    pinned.blocks.erase(data);
    std::free(data);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return IsPinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return allocator; }

  c10::Allocator* allocator = new PinnedAllocator;
};

struct Streams final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDevice.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}

  c10::Stream getStream(c10::Device /*device*/) const override { return StreamOf(current_stream); }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override { return StreamOf(0); }
  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    TORCH_CHECK(streams_made < kMostStreams);
    return StreamOf(streams_made++);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return StreamOf(std::exchange(current_stream, stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    CheckAssertion("event");
    return QueueOf(stream.id()).End().HasPassed();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    ++counts().waits;
    QueueOf(stream.id()).Synchronize();
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    if (memory) static_cast<Block*>(memory.get_context())->streams.insert(stream.id());
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*index*/,
              const c10::EventFlag /*flag*/) const override {
    destroyEvent(std::exchange(*event, new Queue::Mark(QueueOf(stream.id()).End())), 0);
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Queue::Mark*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) QueueOf(stream.id()).WaitFor(*static_cast<Queue::Mark*>(event));
  }
  // Operators run a queue to its end. If an event has not passed, none has followed it.
  bool queryEvent(void* event) const override {
    CheckAssertion("event");
    const auto* mark = static_cast<Queue::Mark*>(event);
    if (mark == nullptr || mark->HasPassed()) return true;
    ++counts().waits;
    return mark->Reach();
  }
};

}  // namespace

Counts& counts() {
  static Counts all;
  return all;
}

void Register() {
  c10::register_privateuse1_backend("strict");
  c10::impl::device_guard_impl_registry[static_cast<size_t>(kDevice.type())] = new Streams;
  c10::SetAllocator(kDevice.type(), Allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::globalContext().lazyInitDevice(kDevice.type());
}

Queue& CurrentQueue() { return QueueOf(current_stream); }
bool IsOnDefaultStream() { return current_stream == 0; }

c10::Allocator* Allocator() {
  static auto* const allocator = new DeviceAllocator;
  return allocator;
}

bool IsPinned(const void* data) {
  Pinned& pinned = Pinned::Get();
  const absl::MutexLock lock(pinned.mutex);
  return pinned.blocks.contains(data);
}

void CheckStream(const c10::DataPtr& memory) {
  TORCH_CHECK(
      !memory || static_cast<Block*>(memory.get_context())->streams.contains(current_stream),
      "a tensor of another stream is used without being recorded on this one");
}

void CheckAssertion(std::string_view kind) {
  TORCH_CHECK(!FailedAssertion::Fails(kind), "CUDA error: ", FailedAssertion::kText);
}

}  // namespace gradmesh::doubles::strict
