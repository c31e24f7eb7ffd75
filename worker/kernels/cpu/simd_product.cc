// Implements SmallProduct with tiles of sums that stay in registers.
#include <algorithm>
#include <chrono>
#include <span>
#include <vector>

#include <cmath>
#include "common/base/box.h"
#include "worker/kernels/cpu/parallel.h"
#include "worker/kernels/cpu/product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/simd_product.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradmesh::kernels::HWY_NAMESPACE {
namespace {

#include "worker/kernels/cpu/floats.inc"

// A tile's sums, one row of B and a factor must fit in the registers, of which AVX-512 has 32 and
// the others 16.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;

using Terms = std::span<const SmallProduct::Term>;

// `last` loads and stores the last of the tile's vectors.
template <int kRows, int kVectors, typename Lanes>
HWY_NOINLINE void MultiplyTile(const SmallProduct& product, Terms terms, int64_t row,
                               int64_t column, Lanes last) {
  const auto load = [last](const float* from, int v) HWY_ATTR {
    return (v + 1 < kVectors ? Whole().Load(from + v * kLanes) : last.Load(from + v * kLanes))
        .lanes;
  };
  hn::Vec<Tag> sums[kRows * kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] = product.start == nullptr
                  ? hn::Zero(Tag())
                  : load(product.start + (row + i / kVectors) * product.start_stride + column,
                         i % kVectors);
  }
  const int64_t row_stride = product.a_row_stride;
  const int64_t depth_stride = product.a_depth_stride;
  const int64_t b_stride = product.b_stride;
  for (const SmallProduct::Term& term : terms) {
    const float* a = term.a + row * row_stride;
    const float* b = term.b + column;
    for (int64_t k = product.depth; k > 0; --k, a += depth_stride, b += b_stride) {
      hn::Vec<Tag> factors[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) factors[v] = load(b, v);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const hn::Vec<Tag> factor = hn::Set(Tag(), a[r * row_stride]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          sums[r * kVectors + v] = hn::MulAdd(factor, factors[v], sums[r * kVectors + v]);
        }
      }
    }
  }
  float* const c = product.c + row * product.c_stride + column;
  const int64_t c_stride = product.c_stride;
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    float* const to = c + i / kVectors * c_stride + i % kVectors * kLanes;
    if (i % kVectors + 1 < kVectors) {
      Whole().Store(sums[i], to);
    } else {
      last.Store(sums[i], to);
    }
  }
}

// Picks the tile that has these numbers of rows and columns.
template <int kRows = kTileRows, int kVectors = kTileVectors>
HWY_INLINE void MultiplyPart(const SmallProduct& product, Terms terms, Range rows, Range columns) {
  const int64_t rest = columns.size() - (kVectors - 1) * kLanes;
  if constexpr (kVectors > 1) {
    if (kRows == kTileRows && rest <= 0) {
      return MultiplyPart<kTileRows, kVectors - 1>(product, terms, rows, columns);
    }
  }
  if constexpr (kRows > 1) {
    if (rows.size() < kRows) {
      return MultiplyPart<kRows - 1, kVectors>(product, terms, rows, columns);
    }
  }
  if (rest == kLanes) {
    MultiplyTile<kRows, kVectors>(product, terms, rows.begin, columns.begin, Whole());
  } else {
    MultiplyTile<kRows, kVectors>(product, terms, rows.begin, columns.begin, Part{rest});
  }
}

void MultiplyAll(const SmallProduct& product, Terms terms) {
  constexpr int64_t kTileColumns = kTileVectors * kLanes;
  for (int64_t column = 0; column < product.columns; column += kTileColumns) {
    const Range columns = {column, std::min(column + kTileColumns, product.columns)};
    for (int64_t row = 0; row < product.rows;) {
      // The last two tiles share their rows evenly, since a tile of few rows is slow.
      const int64_t left = product.rows - row;
      const int64_t count = left <= kTileRows ? left : std::min<int64_t>(kTileRows, (left + 1) / 2);
      MultiplyPart(product, terms, {row, row + count}, columns);
      row += count;
    }
  }
}

}  // namespace
}  // namespace gradmesh::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradmesh::kernels {

HWY_EXPORT(MultiplyAll);

void Multiply(const SmallProduct& product, std::span<const SmallProduct::Term> terms) {
  HWY_DYNAMIC_DISPATCH(MultiplyAll)(product, terms);
}

double MeasureFlopsOfCore() {
  constexpr int64_t kSize = 64;
  constexpr int64_t kRows = 6;
  float* const b = ThreadBuffer((kSize + 2 * kRows) * kSize);
  float* const a = b + kSize * kSize;
  float* const c = a + kRows * kSize;
  std::fill(b, c, 1.0f);
  const std::vector<SmallProduct::Term> terms(kSize, {a, b});
  // The fastest of several runs is one that nothing has interrupted.
  std::chrono::duration<double> fastest = std::chrono::seconds(1);
  for (int run = 0; run < 32; ++run) {
    const auto start = std::chrono::steady_clock::now();
    Multiply({kRows, kSize, kSize, kSize, 1, kSize, c, kSize}, terms);
    fastest =
        std::min<std::chrono::duration<double>>(fastest, std::chrono::steady_clock::now() - start);
  }
  return 2.0 * kRows * kSize * kSize * kSize / std::max(fastest.count(), 1e-6);
}

}  // namespace gradmesh::kernels
#endif
