// Multiplies and transposes matrices that are small enough for a core's cache, on the calling
// thread. Nothing is packed first, so a call costs little more than its arithmetic.
#ifndef GRADMESH_WORKER_KERNELS_CPU_PRODUCT_H_
#define GRADMESH_WORKER_KERNELS_CPU_PRODUCT_H_

#include <xmmintrin.h>
#include <cstdint>
#include <span>

namespace gradmesh::kernels {

// Describes C = start + the sum over the terms of A x B. Each A is [rows, depth], and may be
// transposed by its strides. The rows of B and of C are contiguous.
struct SmallProduct {
  struct Term {
    const float* a;
    const float* b;
  };

  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  int64_t a_row_stride = 0;
  int64_t a_depth_stride = 1;
  int64_t b_stride = 0;
  float* c = nullptr;
  int64_t c_stride = 0;
  // The start is zero if this is null. It may be `c` itself, or with a stride of 0 a bias.
  const float* start = nullptr;
  int64_t start_stride = 0;
};

void Multiply(const SmallProduct& product, std::span<const SmallProduct::Term> terms);

inline void Multiply(const SmallProduct& product, const float* a, const float* b) {
  const SmallProduct::Term term = {a, b};
  Multiply(product, {&term, 1});
}

// Returns the floating-point operations a second of a product whose operands are in the L1 cache,
// which is a core's peak.
double MeasureFlopsOfCore();

// Copies each column of a matrix to the row at `row_of(column)`.
template <typename RowOf>
void Transpose(const float* from, int64_t rows, int64_t columns, int64_t stride, RowOf row_of) {
  int64_t column = 0;
  for (; column + 4 <= columns; column += 4) {
    float* const to[] = {row_of(column), row_of(column + 1), row_of(column + 2),
                         row_of(column + 3)};
    int64_t row = 0;
    for (; row + 4 <= rows; row += 4) {
      __m128 block[4];
      for (int i = 0; i < 4; ++i) block[i] = _mm_loadu_ps(from + (row + i) * stride + column);
      _MM_TRANSPOSE4_PS(block[0], block[1], block[2], block[3]);
      for (int i = 0; i < 4; ++i) _mm_storeu_ps(to[i] + row, block[i]);
    }
    for (; row < rows; ++row) {
      for (int i = 0; i < 4; ++i) to[i][row] = from[row * stride + column + i];
    }
  }
  for (; column < columns; ++column) {
    float* const to = row_of(column);
    for (int64_t row = 0; row < rows; ++row) to[row] = from[row * stride + column];
  }
}

// Writes the transpose of a matrix to `to`, whose rows have no gaps.
inline void TransposeTo(float* to, const float* from, int64_t rows, int64_t columns,
                        int64_t stride) {
  Transpose(from, rows, columns, stride, [=](int64_t column) { return to + column * rows; });
}

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_CPU_PRODUCT_H_
