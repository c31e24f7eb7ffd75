// A small matrix multiplication, for a few rows times a packed matrix that is used many times.
// Include this after floats.inc.

// A panel's row is this many vectors wide.
constexpr int kPanelVectors = 4;
constexpr int64_t kPanelFloats = kPanelVectors * kLanes;
// A strip is the columns of a panel that are multiplied at once. Its sums, one of its rows and a
// factor must fit in the registers, of which AVX-512 has 32 and the others 16.
constexpr int kTileRows = 6;
constexpr int kStripVectors = kLanes == 16 ? 4 : 2;

// A matrix cut into panels of columns, each of which is contiguous.
class Panels {
 public:
  Panels(int64_t count, int64_t depth)
      : count_(count),
        depth_(depth),
        floats_(hwy::AllocateAligned<float>(count * depth * kPanelFloats)) {}

  int64_t count() const { return count_; }
  float* Row(int64_t panel, int64_t row) const {
    return floats_.get() + (panel * depth_ + row) * kPanelFloats;
  }

 private:
  int64_t count_;
  int64_t depth_;
  hwy::AlignedFreeUniquePtr<float[]> floats_;
};

template <int kRows = kTileRows>
HWY_NOINLINE void MultiplyStrip(const float* matrix, int64_t depth, std::span<const int64_t> rows,
                                const float* strip, float* sums) {
  if constexpr (kRows > 1) {
    if (rows.size() < kRows) return MultiplyStrip<kRows - 1>(matrix, depth, rows, strip, sums);
  }
  constexpr int kTotals = kRows * kStripVectors;
  const auto sum = [&](int i) {
    return sums + i / kStripVectors * kPanelFloats + i % kStripVectors * kLanes;
  };
  const float* from[kRows];
  hn::Vec<Tag> totals[kTotals];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) from[r] = matrix + rows[r] * depth;
#pragma GCC unroll 32
  for (int i = 0; i < kTotals; ++i) totals[i] = hn::Load(Tag(), sum(i));
  for (int64_t k = 0; k < depth; ++k, strip += kPanelFloats) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const hn::Vec<Tag> factor = hn::Set(Tag(), from[r][k]);
#pragma GCC unroll 4
      for (int v = 0; v < kStripVectors; ++v) {
        hn::Vec<Tag>& total = totals[r * kStripVectors + v];
        total = hn::MulAdd(factor, hn::Load(Tag(), strip + v * kLanes), total);
      }
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kTotals; ++i) hn::Store(totals[i], Tag(), sum(i));
}

// Adds the products of the rows `rows` of `matrix` with a panel to `sums`, which has kPanelFloats
// for each.
HWY_INLINE void MultiplyTile(const float* matrix, int64_t depth, std::span<const int64_t> rows,
                             const float* panel, float* sums) {
  for (int64_t first = 0; first < kPanelFloats; first += kStripVectors * kLanes) {
    MultiplyStrip(matrix, depth, rows, panel + first, sums + first);
  }
}

// Calls visit(panel, rows) for tiles of nearly equal size, one panel after the other.
template <typename Visit>
HWY_INLINE void ForEachTile(const Panels& panels, std::span<const int64_t> rows, Visit visit) {
  for (int64_t panel = 0; panel < panels.count(); ++panel) {
    std::span rest = rows;
    for (int64_t tiles = CeilDiv(std::ssize(rows), kTileRows); tiles > 0; --tiles) {
      const int64_t count = CeilDiv(std::ssize(rest), tiles);
      visit(panel, rest.first(count));
      rest = rest.subspan(count);
    }
  }
}
