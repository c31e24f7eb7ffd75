#ifndef GRADMESH_WORKER_KERNELS_CPU_PARALLEL_H_
#define GRADMESH_WORKER_KERNELS_CPU_PARALLEL_H_

#include <xmmintrin.h>

#include <algorithm>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "common/base/box.h"

// These helpers spread the CPU kernels' work over the calling thread's OpenMP threads.
namespace gradmesh::kernels {

// Flushes denormals to zero on this thread while it is in scope. An optimizer's decaying moments
// turn denormal, and arithmetic on those is many times slower.
class FlushDenormals {
 public:
  FlushDenormals() { _mm_setcsr(saved_ | kFlushToZero | kDenormalsAreZero); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000;
  static constexpr unsigned kDenormalsAreZero = 0x40;

  const unsigned saved_ = _mm_getcsr();
};

// Cuts `count` items of `item_elements` each into chunks that do not depend on the number of
// threads.
class Chunks {
 public:
  Chunks(int64_t count, int64_t item_elements)
      : items_(count),
        chunk_items_(std::max<int64_t>(1, kElements / std::max<int64_t>(1, item_elements))) {}

  int64_t size() const { return CeilDiv(items_, chunk_items_); }
  Range operator[](int64_t chunk) const {
    return {chunk * chunk_items_, std::min(items_, (chunk + 1) * chunk_items_)};
  }

 private:
  // A chunk is large enough to be worth a thread, and small enough to sum in float32.
  static constexpr int64_t kElements = 16384;

  int64_t items_;
  int64_t chunk_items_;
};

// Calls body(i) for each i below `count`. Up to `most_alone` calls run on the calling thread, since
// they are not worth waking the others.
inline void ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> body,
                        int64_t most_alone = 2) {
  if (count <= most_alone) {
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
  // A thread may be held up, as by the one that reads batches. The others then take its work.
#pragma omp parallel for schedule(guided)
  for (int64_t i = 0; i < count; ++i) body(i);
}

inline void ParallelFor(const Chunks& chunks, absl::FunctionRef<void(Range)> body) {
  ParallelFor(chunks.size(), [&](int64_t chunk) { body(chunks[chunk]); });
}

// Calls body(i) for each i below `count`, with denormals flushed. It suits tasks of uneven size,
// each of which is worth a thread.
void RunTasks(int64_t count, absl::FunctionRef<void(int64_t)> body);

// Returns aligned scratch memory that belongs to the calling thread until its next call.
float* ThreadBuffer(int64_t floats);

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CPU_PARALLEL_H_
