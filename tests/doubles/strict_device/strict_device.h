#ifndef GRADMESH_TESTS_DOUBLES_STRICT_DEVICE_STRICT_DEVICE_H_
#define GRADMESH_TESTS_DOUBLES_STRICT_DEVICE_STRICT_DEVICE_H_

#include <atomic>
#include <cstdint>

#include "c10/core/Allocator.h"
#include "c10/core/Device.h"
#include "tests/doubles/cuda/queue.h"

// A double of a GPU for LibTorch: its PrivateUse1 device, over host memory. It refuses an operator
// that mixes its tensors with the host's, or uses a tensor of another stream unannounced. It counts
// what would make the host wait.
namespace gradmesh::doubles::strict {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
inline const c10::Device kDevice(c10::DeviceType::PrivateUse1, 0);

struct Counts {
  std::atomic<int64_t> copies_to_host = 0;
  // Blocking copies, results whose shape the host must learn, and polls of the newest work.
  std::atomic<int64_t> waits = 0;
  // Copies to the device beside the computing.
  std::atomic<int64_t> staged_copies = 0;
  std::atomic<int64_t> bytes = 0;
  std::atomic<int64_t> peak_bytes = 0;
  int64_t capacity = INT64_MAX;
};

Counts& counts();

// Makes the device known to LibTorch.
void Register();

// That of the calling thread.
Queue& CurrentQueue();
bool IsOnDefaultStream();
c10::Allocator* Allocator();
bool IsPinned(const void* data);

// Throws unless the current stream may use this memory.
void CheckStream(const c10::DataPtr& memory);

}  // namespace gradmesh::doubles::strict

#endif  // GRADMESH_TESTS_DOUBLES_STRICT_DEVICE_STRICT_DEVICE_H_
