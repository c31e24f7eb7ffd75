#include "worker/kernels/cpu/parallel.h"

#include <exception>
#include <new>

#include "hwy/aligned_allocator.h"

namespace gradmesh::kernels {

void RunTasks(int64_t count, absl::FunctionRef<void(int64_t)> body) {
  // An exception must not leave an OpenMP thread, and a task may run out of memory.
  std::exception_ptr failure;
  const auto run = [&](int64_t task) {
    const FlushDenormals flush;
    try {
      body(task);
    } catch (const std::bad_alloc&) {
#pragma omp critical
      failure = std::current_exception();
    }
  };
  if (count == 1) {
    run(0);
  } else {
#pragma omp parallel for schedule(dynamic)
    for (int64_t task = 0; task < count; ++task) run(task);
  }
  if (failure) std::rethrow_exception(failure);
}

float* ThreadBuffer(int64_t floats) {
  thread_local hwy::AlignedFreeUniquePtr<float[]> buffer;
  thread_local int64_t capacity = 0;
  if (floats > capacity) {
    capacity = 0;
    buffer = hwy::AllocateAligned<float>(floats);
    if (buffer == nullptr) throw std::bad_alloc();
    capacity = floats;
  }
  return buffer.get();
}

}  // namespace gradmesh::kernels
