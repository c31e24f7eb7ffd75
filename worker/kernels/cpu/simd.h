#ifndef GRADMESH_WORKER_KERNELS_CPU_SIMD_H_
#define GRADMESH_WORKER_KERNELS_CPU_SIMD_H_

#include <array>
#include <cmath>
#include <cstdint>

#include "worker/kernels/cpu/deferred_steps.h"
#include "worker/kernels/kernels.h"

// The loops of the CPU kernels, on one thread. Each is compiled for several instruction sets, and
// picks one when it is called.
namespace gradmesh::kernels::simd {

void GatherRows(const float* source, int64_t width, const int64_t* rows, Range range, float* out);
void SumRows(const float* source, int64_t width, const Segments& segments, Range range, float* out);

// `first` is the global position of the first of `count` consecutive elements.
void Fill(const Distribution& distribution, uint64_t key, int64_t first, int64_t count, float* out);
void Dropout(float rate, uint64_t key, int64_t first, int64_t count, const float* in, float* out);

using Sums = std::array<double, 2>;

// Runs one phase of the optimizer over `range`, which counts listed rows for Coverage::kListedRows
// and else all rows. Returns the sums of squares of a measuring phase, or the penalty of an update.
Sums RunPhase(Phase phase, const UpdateStep& step, const UpdateTarget& target, Range range);
// Takes each lagging row through the steps that it has missed. `steps` counts all steps so far.
void Replay(const DeferredSteps::History& history, int64_t steps,
            std::span<const DeferredSteps::Lag> lags, DeferredSteps::Penalties& penalties);
double Penalty(const float* values, int64_t count, float l1, float l2);
double NonFinite(const float* values, int64_t count);

}  // namespace gradmesh::kernels::simd

#endif  // GRADMESH_WORKER_KERNELS_CPU_SIMD_H_
