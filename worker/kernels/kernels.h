#ifndef GRADMESH_WORKER_KERNELS_KERNELS_H_
#define GRADMESH_WORKER_KERNELS_KERNELS_H_

#include <cstdint>
#include <span>

#include "common/base/box.h"
#include "common/base/stream.h"
#include "worker/kernels/random_values.h"
#include "worker/kernels/update.h"

namespace gradmesh::kernels {

// Segment i is the entries from offsets[i] up to offsets[i + 1]. Entry e stands for the row rows[e]
// of a matrix, times weights[e] if there are weights.
struct Segments {
  int64_t count = 0;
  int64_t entries = 0;
  const int64_t* offsets = nullptr;
  const int64_t* rows = nullptr;
  const float* weights = nullptr;
};

// All devices add a segment of up to this many entries in order, and so get the same bits. Each
// kind of device has its own fixed order for longer ones.
inline constexpr int64_t kLongestOrderedSegment = 128;

// gradmesh's own kernels for one kind of device: embedding lookups, random values and the fused
// optimizer. Pointers are to that device's memory, and matrices are dense and row-major. A GPU's
// calls are asynchronous on `stream`. No result depends on the number of threads or on timing.
class Kernels {
 public:
  virtual ~Kernels() = default;

  // out[i] = source[rows[i]]
  virtual void GatherRows(Stream stream, const float* source, int64_t width, const int64_t* rows,
                          int64_t count, float* out) const = 0;

  // out[i] = the sum of segment i. This is the product of a sparse and a dense matrix, its
  // gradient, a pooled lookup, and the summing of repeated ids.
  virtual void SumRows(Stream stream, const float* source, int64_t width, const Segments& segments,
                       float* out) const = 0;

  // Fill and Dropout work on `part` of a global array, which is all that `in` and `out` hold. An
  // element's random value follows from its global position. `out` may be `in`.
  virtual void Fill(Stream stream, const Distribution& distribution, uint64_t key, const Runs& part,
                    float* out) const = 0;
  virtual void Dropout(Stream stream, float rate, uint64_t key, const Runs& part, const float* in,
                       float* out) const = 0;

  // These two add to each target's `gradient_squares` or `step_squares`, and change no weights or
  // optimizer state. A gradient includes that of the penalties.
  virtual void MeasureGradients(Stream stream, std::span<const UpdateTarget> targets) const = 0;
  virtual void MeasureSteps(Stream stream, const UpdateStep& step,
                            std::span<const UpdateTarget> targets) const = 0;

  // Computes the penalties and updates the weights and optimizer state, in one pass over each
  // target.
  virtual void Update(Stream stream, const UpdateStep& step,
                      std::span<const UpdateTarget> targets) const = 0;

  // *sum += l1 * sum(|values|) + l2 * sum(values^2)
  virtual void AddPenalty(Stream stream, const float* values, int64_t count, float l1, float l2,
                          double* sum) const = 0;
  // *sum += the number of values that have overflowed or are not a number
  virtual void CountNonFinite(Stream stream, const float* values, int64_t count,
                              double* sum) const = 0;
};

// Returns the CPU's kernels, which use this host's best instruction set and the calling thread's
// OpenMP threads.
const Kernels& CpuKernels();

// Keeps all CPU kernels of this process to AVX2 or less.
void AvoidAvx512();

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_KERNELS_H_
