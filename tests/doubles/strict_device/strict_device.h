#ifndef GRADMESH_TESTS_DOUBLES_STRICT_DEVICE_STRICT_DEVICE_H_
#define GRADMESH_TESTS_DOUBLES_STRICT_DEVICE_STRICT_DEVICE_H_

#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

#include "ATen/core/function_schema.h"
#include "c10/core/Allocator.h"
#include "c10/core/Device.h"
#include "tests/doubles/cuda/queue.h"

// The strict device is a double of a GPU for LibTorch: its PrivateUse1 device, over host memory. It
// refuses an operator that mixes its tensors with the host's, or uses a tensor of another stream
// unannounced. It counts what would make the host wait.
namespace gradmesh::doubles::strict {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
inline const c10::Device kDevice(c10::DeviceType::PrivateUse1, 0);

struct Counts {
  std::atomic<int64_t> copies_to_host = 0;
  // Counts blocking copies, results whose shape the host must learn, and polls of the newest work.
  std::atomic<int64_t> waits = 0;
  // Counts the copies to the device that overlap with computing.
  std::atomic<int64_t> staged_copies = 0;
  // Counts the calls whose results on a GPU would depend on timing.
  std::atomic<int64_t> unrepeatable_kernels = 0;
  // Counts the indices that deterministic sums into a tensor would sort.
  std::atomic<int64_t> sorted_keys = 0;
  std::atomic<int64_t> bytes = 0;
  std::atomic<int64_t> peak_bytes = 0;
  int64_t capacity = INT64_MAX;
};

Counts& counts();

// Makes the device known to LibTorch.
void Register();

// Returns the calling thread's current stream.
Queue& CurrentQueue();
bool IsOnDefaultStream();
c10::Allocator* Allocator();
bool IsPinned(const void* data);

// Throws unless the current stream may use this memory.
void CheckStream(const c10::DataPtr& memory);
// Throws if CUDA's kernel would in deterministic mode, and counts what bears on that mode.
void CheckDeterminism(const c10::FunctionSchema& schema, const std::vector<c10::IValue>& arguments);
// Throws as LibTorch does if a call of this kind meets a FailedAssertion.
void CheckAssertion(std::string_view kind);

}  // namespace gradmesh::doubles::strict

#endif  // GRADMESH_TESTS_DOUBLES_STRICT_DEVICE_STRICT_DEVICE_H_
