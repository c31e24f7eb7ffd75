#include <algorithm>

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

// This many vectors of a sum stay in registers.
constexpr int kMostVectors = 8;

// Sums the columns that start at `source` and `out`. The last of their vectors may be a part.
template <int kVectors>
HWY_INLINE void SumColumns(const float* source, int64_t width, Part last, const Segments& segments,
                           Range range, float* out) {
  const int64_t last_entry = segments.offsets[range.end];
  for (int64_t i = range.begin; i < range.end; ++i) {
    hn::Vec<Tag> sums[kVectors];
    for (hn::Vec<Tag>& sum : sums) sum = hn::Zero(Tag());
    for (int64_t entry = segments.offsets[i]; entry < segments.offsets[i + 1]; ++entry) {
      if (entry + kPrefetchDistance < last_entry) {
        PrefetchRow(source + segments.rows[entry + kPrefetchDistance] * width, kVectors * kLanes);
      }
      const float* row = source + segments.rows[entry] * width;
      const Floats weight = segments.weights == nullptr ? 1.0f : segments.weights[entry];
      for (int v = 0; v < kVectors; ++v) {
        const float* at = row + v * kLanes;
        sums[v] = (sums[v] + (v + 1 < kVectors ? Whole().Load(at) : last.Load(at)) * weight).lanes;
      }
    }
    for (int v = 0; v + 1 < kVectors; ++v) Whole().Store(sums[v], out + i * width + v * kLanes);
    last.Store(sums[kVectors - 1], out + i * width + (kVectors - 1) * kLanes);
  }
}

template <int kVectors = kMostVectors>
HWY_INLINE void SumColumns(const float* source, int64_t width, int64_t columns,
                           const Segments& segments, Range range, float* out) {
  const int64_t rest = columns - (kVectors - 1) * kLanes;
  if constexpr (kVectors > 1) {
    if (rest <= 0) return SumColumns<kVectors - 1>(source, width, columns, segments, range, out);
  }
  SumColumns<kVectors>(source, width, Part{rest}, segments, range, out);
}

void SumRows(const float* source, int64_t width, const Segments& segments, Range range,
             float* out) {
  constexpr int64_t kMostColumns = kMostVectors * kLanes;
  for (int64_t first = 0; first < width; first += kMostColumns) {
    SumColumns(source + first, width, std::min(kMostColumns, width - first), segments, range,
               out + first);
  }
}

// The compiler vectorises these two from the arithmetic that other devices share.
void Fill(const Distribution& distribution, uint64_t key, int64_t first, int64_t count,
          float* out) {
  const Distribution copy = distribution;
  for (int64_t i = 0; i < count; ++i) out[i] = SampleElement(copy, key, first + i);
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
