#include "worker/kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/simd_rows.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradmesh::kernels::simd::HWY_NAMESPACE {
namespace {

#include "worker/kernels/cpu/floats.inc"

void GatherRows(const float* source, int64_t width, const int64_t* rows, Range range, float* out) {
  for (int64_t i = range.begin; i < range.end; ++i) {
    if (i + kPrefetchDistance < range.end) {
      PrefetchRow(source + rows[i + kPrefetchDistance] * width, width);
    }
    const float* from = source + rows[i] * width;
    float* to = out + i * width;
    ForEachVector(width,
                  [&](int64_t at, auto lanes) { lanes.Store(lanes.Load(from + at), to + at); });
  }
}

void SumRows(const float* source, int64_t width, const Segments& segments, Range range,
             float* out) {
  const int64_t last_entry = segments.offsets[range.end];
  for (int64_t i = range.begin; i < range.end; ++i) {
    float* sum = out + i * width;
    const Range entries = {segments.offsets[i], segments.offsets[i + 1]};
    if (entries.size() == 0) {
      ForEachVector(width, [&](int64_t at, auto lanes) { lanes.Store(0.0f, sum + at); });
    }
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      if (entry + kPrefetchDistance < last_entry) {
        PrefetchRow(source + segments.rows[entry + kPrefetchDistance] * width, width);
      }
      const float* row = source + segments.rows[entry] * width;
      const Floats weight = segments.weights == nullptr ? 1.0f : segments.weights[entry];
      const bool first = entry == entries.begin;
      ForEachVector(width, [&](int64_t at, auto lanes) {
        const Floats term = lanes.Load(row + at) * weight;
        lanes.Store(first ? term : lanes.Load(sum + at) + term, sum + at);
      });
    }
  }
}

// The compiler vectorises these two from the arithmetic that other devices share.
void Fill(const Distribution& distribution, uint64_t key, int64_t first, int64_t count,
          float* out) {
  const Distribution copy = distribution;
  for (int64_t i = 0; i < count; ++i) out[i] = DrawElement(copy, key, first + i);
}

void Dropout(float rate, uint64_t key, int64_t first, int64_t count, const float* in, float* out) {
  for (int64_t i = 0; i < count; ++i) out[i] = in[i] * DropoutFactor(rate, key, first + i);
}

}  // namespace
}  // namespace gradmesh::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradmesh::kernels::simd {

HWY_EXPORT(GatherRows);
HWY_EXPORT(SumRows);
HWY_EXPORT(Fill);
HWY_EXPORT(Dropout);

void GatherRows(const float* source, int64_t width, const int64_t* rows, Range range, float* out) {
  HWY_DYNAMIC_DISPATCH(GatherRows)(source, width, rows, range, out);
}

void SumRows(const float* source, int64_t width, const Segments& segments, Range range,
             float* out) {
  HWY_DYNAMIC_DISPATCH(SumRows)(source, width, segments, range, out);
}

void Fill(const Distribution& distribution, uint64_t key, int64_t first, int64_t count,
          float* out) {
  HWY_DYNAMIC_DISPATCH(Fill)(distribution, key, first, count, out);
}

void Dropout(float rate, uint64_t key, int64_t first, int64_t count, const float* in, float* out) {
  HWY_DYNAMIC_DISPATCH(Dropout)(rate, key, first, count, in, out);
}

}  // namespace gradmesh::kernels::simd
#endif
