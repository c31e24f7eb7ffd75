// Implements batch_norm.h, in chunks of rows that stay in the cache.
#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/functional/function_ref.h"
#include "worker/kernels/cpu/batch_norm.h"
#include "worker/kernels/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/simd_batch_norm.cc"
#include "hwy/foreach_target.h"
// These two headers must follow foreach_target.h.
#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradmesh::kernels::HWY_NAMESPACE {
namespace {

#include "worker/kernels/cpu/floats.inc"
#include "worker/kernels/cpu/functions.inc"

// Calls visit(element, channel, lanes) for all vectors of some rows.
template <typename Visit>
HWY_INLINE void ForEachElement(const BatchNorm& norm, Range rows, Visit visit) {
  const int64_t channels = norm.channels;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    ForEachVector(channels, [&](int64_t at, auto lanes) { visit(row * channels + at, at, lanes); });
  }
}

template <typename Lanes>
HWY_INLINE void AddTo(float* sum, Floats term, Lanes lanes) {
  lanes.Store(lanes.Load(sum) + term, sum);
}

template <typename Lanes>
HWY_INLINE Floats BeforeRelu(const BatchNorm& norm, const float* of_y, int64_t i, Lanes lanes) {
  const Floats gradient = lanes.Load(of_y + i);
  return norm.has_relu ? IfPositive(lanes.Load(norm.y + i), gradient, 0.0f) : gradient;
}

// The squares are taken around the chunk's own mean, since float32 would lose a small variance
// beside a large mean.
void MomentsOfRows(const BatchNorm& norm, Range rows, double* sums) {
  const int64_t channels = norm.channels;
  float* const centers = ThreadBuffer(3 * channels);
  float* const rests = centers + channels;
  float* const squares = rests + channels;
  std::fill_n(centers, 3 * channels, 0);
  const float share = 1.0f / static_cast<float>(rows.size());
  ForEachElement(norm, rows, [&](int64_t i, int64_t c, auto lanes) {
    AddTo(centers + c, lanes.Load(norm.x + i) * share, lanes);
  });
  ForEachElement(norm, rows, [&](int64_t i, int64_t c, auto lanes) {
    const Floats rest = lanes.Load(norm.x + i) - lanes.Load(centers + c);
    AddTo(rests + c, rest, lanes);
    AddTo(squares + c, rest * rest, lanes);
  });
  for (int64_t c = 0; c < channels; ++c) {
    const double center = centers[c];
    sums[c] = center * static_cast<double>(rows.size()) + rests[c];
    sums[channels + c] = squares[c] + center * (sums[c] + rests[c]);
  }
}

void NormalizeRows(const BatchNorm& norm, Range rows, const float* shift, const float* residual) {
  ForEachElement(norm, rows, [&, norm](int64_t i, int64_t c, auto lanes) {
    const Floats centered = lanes.Load(norm.x + i) - lanes.Load(norm.mean + c);
    Floats y = MultiplyAdd(centered, lanes.Load(norm.scale + c), lanes.Load(shift + c));
    if (residual != nullptr) y = y + lanes.Load(residual + i);
    lanes.Store(norm.has_relu ? IfPositive(y, y, 0.0f) : y, norm.y + i);
  });
}

void GradientMomentsOfRows(const BatchNorm& norm, Range rows, const float* of_y, double* sums) {
  float* const partial = ThreadBuffer(2 * norm.channels);
  std::fill_n(partial, 2 * norm.channels, 0);
  ForEachElement(norm, rows, [&, norm](int64_t i, int64_t c, auto lanes) {
    const Floats gradient = BeforeRelu(norm, of_y, i, lanes);
    AddTo(partial + c, gradient, lanes);
    AddTo(partial + norm.channels + c,
          gradient * (lanes.Load(norm.x + i) - lanes.Load(norm.mean + c)), lanes);
  });
  std::copy_n(partial, 2 * norm.channels, sums);
}

void BackwardRows(const BatchNorm& norm, Range rows, const float* of_y, const float* offset,
                  const float* slope, float* of_x, float* of_residual) {
  ForEachElement(norm, rows, [&, norm](int64_t i, int64_t c, auto lanes) {
    const Floats gradient = BeforeRelu(norm, of_y, i, lanes);
    const Floats centered = lanes.Load(norm.x + i) - lanes.Load(norm.mean + c);
    const Floats rest = gradient - lanes.Load(offset + c) - centered * lanes.Load(slope + c);
    lanes.Store(rest * lanes.Load(norm.scale + c), of_x + i);
    if (of_residual != nullptr) lanes.Store(gradient, of_residual + i);
  });
}

}  // namespace
}  // namespace gradmesh::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradmesh::kernels {

HWY_EXPORT(MomentsOfRows);
HWY_EXPORT(NormalizeRows);
HWY_EXPORT(GradientMomentsOfRows);
HWY_EXPORT(BackwardRows);

namespace {

// Adds up, in order, the two sums for each channel that `body` writes for each chunk of rows.
void SumChunks(const BatchNorm& norm, double* sums, absl::FunctionRef<void(Range, double*)> body) {
  // A chunk has from 64 to 512 rows. Fewer would make many sums, and more would round too much.
  const Chunks chunks(norm.rows, std::clamp<int64_t>(norm.channels, 32, 256));
  const int64_t count = 2 * norm.channels;
  std::vector<double> parts(chunks.size() * count);
  RunTasks(chunks.size(), [&](int64_t chunk) { body(chunks[chunk], &parts[chunk * count]); });
  std::fill_n(sums, count, 0);
  for (int64_t chunk = 0; chunk < chunks.size(); ++chunk) {
    for (int64_t i = 0; i < count; ++i) sums[i] += parts[chunk * count + i];
  }
}

}  // namespace

void SumMoments(const BatchNorm& norm, double* sums) {
  SumChunks(norm, sums, [&](Range rows, double* part) {
    HWY_DYNAMIC_DISPATCH(MomentsOfRows)(norm, rows, part);
  });
}

void Normalize(const BatchNorm& norm, const float* shift, const float* residual) {
  ParallelFor(Chunks(norm.rows, norm.channels), [&](Range rows) {
    HWY_DYNAMIC_DISPATCH(NormalizeRows)(norm, rows, shift, residual);
  });
}

void SumGradientMoments(const BatchNorm& norm, const float* of_y, double* sums) {
  SumChunks(norm, sums, [&](Range rows, double* part) {
    HWY_DYNAMIC_DISPATCH(GradientMomentsOfRows)(norm, rows, of_y, part);
  });
}

void NormalizeBackward(const BatchNorm& norm, const float* of_y, const float* offset,
                       const float* slope, float* of_x, float* of_residual) {
  ParallelFor(Chunks(norm.rows, norm.channels), [&](Range rows) {
    HWY_DYNAMIC_DISPATCH(BackwardRows)(norm, rows, of_y, offset, slope, of_x, of_residual);
  });
}

}  // namespace gradmesh::kernels
#endif
