#ifndef GRADMESH_WORKER_KERNELS_GRID_ROWS_H_
#define GRADMESH_WORKER_KERNELS_GRID_ROWS_H_

#include "worker/kernels/grid/grid.h"
#include "worker/kernels/kernels.h"

// The GPU kernels that gather and sum rows of a matrix, for embedding lookups and their gradients.
namespace gradmesh::kernels::grid {

struct RowGather {
  using Shared = NothingShared;

  template <typename Block>
  GM_HOST_DEVICE void operator()(const Block& block) const {
    const Range chunk = BlockChunks(count * width).Of(block.index());
    const bool wide = width % kLanes == 0 && AreAligned(source, out);
    block.Each([&](int thread) {
      ForEachPack(chunk, thread, wide, [&](int64_t at, auto pack) {
        const int64_t i = at / width;
        decltype(pack)::Load(source + rows[i] * width + (at - i * width)).Store(out + at);
      });
    });
  }

  const float* source;
  int64_t width;
  const int64_t* rows;
  int64_t count;
  float* out;
};

// Sums segments of rows. A block takes a tile of the result, and each thread adds up a segment for
// one Pack of that tile. A frequent id, such as padding, would keep a few threads busy long after
// all others had ended, so a whole block shares each long segment. Long segments go to blocks
// round-robin, since frequent ids are often neighbours.
template <int N>
class RowSum {
 public:
  struct Shared {
    Pack<N> parts[kThreads];
    bool has_long_segment;
  };

  RowSum(const float* source, int64_t width, const Segments& segments, float* out)
      : source_(source), width_(width), segments_(segments), out_(out) {
    while (columns_ < kMostColumns && int64_t{columns_} * N < width) columns_ *= 2;
    tiles_across_ = CeilDiv(width, int64_t{columns_} * N);
    // A block sums its long segments one after another, so where they are common each gets its own
    // block.
    const bool are_long = 2 * segments.entries > segments.count * kLongestOrderedSegment;
    tile_segments_ = are_long ? 1 : lines();
  }

  int64_t blocks() const { return tiles_down() * tiles_across_; }

  template <typename Block>
  GM_HOST_DEVICE void operator()(const Block& block) const {
    const int64_t down = block.index() / tiles_across_;
    const int64_t first_column = block.index() % tiles_across_ * columns_ * N;
    Shared& shared = block.shared();
    block.Each([&](int /*thread*/) { shared.has_long_segment = false; });
    block.Each([&](int thread) {
      const int line = thread / columns_;
      const int64_t column = ColumnOf(first_column, thread);
      if (line >= tile_segments_ || column >= width_) return;
      const int64_t own = down * tile_segments_ + line;
      if (own < segments_.count && !IsLong(own)) {
        Sum(EntriesOf(own), 1, column).Store(out_ + own * width_ + column);
      }
      const int64_t dealt = down + line * tiles_down();
      if (dealt < segments_.count && IsLong(dealt)) shared.has_long_segment = true;
    });
    if (!shared.has_long_segment) return;
    for (int64_t dealt = down; dealt < segments_.count; dealt += tiles_down()) {
      if (IsLong(dealt)) SumTogether(block, first_column, dealt);
    }
  }

 private:
  static constexpr int kMostColumns = 16;
  // This many loads are in flight before the first is needed.
  static constexpr int kLoadsAhead = 4;

  GM_HOST_DEVICE int64_t tiles_down() const { return CeilDiv(segments_.count, tile_segments_); }
  // A block's threads form this many lines of `columns_`.
  GM_HOST_DEVICE int lines() const { return kThreads / columns_; }
  GM_HOST_DEVICE int64_t ColumnOf(int64_t first_column, int thread) const {
    return first_column + int64_t{thread % columns_} * N;
  }
  GM_HOST_DEVICE Range EntriesOf(int64_t segment) const {
    return {segments_.offsets[segment], segments_.offsets[segment + 1]};
  }
  GM_HOST_DEVICE bool IsLong(int64_t segment) const {
    return EntriesOf(segment).size() > kLongestOrderedSegment;
  }

  GM_HOST_DEVICE Pack<N> Term(int64_t entry, int64_t column) const {
    const Pack<N> row = Pack<N>::Load(source_ + segments_.rows[entry] * width_ + column);
    return segments_.weights == nullptr ? row : row * segments_.weights[entry];
  }

  // Returns the sum of every `stride`th entry, added in order.
  GM_HOST_DEVICE Pack<N> Sum(Range entries, int64_t stride, int64_t column) const {
    Pack<N> sum = 0.0f;
    int64_t entry = entries.begin;
    for (; entry + (kLoadsAhead - 1) * stride < entries.end; entry += kLoadsAhead * stride) {
      Pack<N> terms[kLoadsAhead];
      for (int i = 0; i < kLoadsAhead; ++i) terms[i] = Term(entry + i * stride, column);
      for (const Pack<N>& term : terms) sum = sum + term;
    }
    for (; entry < entries.end; entry += stride) sum = sum + Term(entry, column);
    return sum;
  }

  template <typename Block>
  GM_HOST_DEVICE void SumTogether(const Block& block, int64_t first_column, int64_t segment) const {
    Pack<N>* const parts = block.shared().parts;
    const Range entries = EntriesOf(segment);
    block.Each([&](int thread) {
      const int64_t column = ColumnOf(first_column, thread);
      const Range own = {entries.begin + thread / columns_, column < width_ ? entries.end : 0};
      parts[thread] = Sum(own, lines(), column);
    });
    for (int half = kThreads / 2; half >= columns_; half /= 2) {
      block.Each([&](int thread) {
        if (thread >= half) return;
        parts[thread] = parts[thread] + parts[thread + half];
        const int64_t column = ColumnOf(first_column, thread);
        if (half == columns_ && column < width_) {
          parts[thread].Store(out_ + segment * width_ + column);
        }
      });
    }
  }

  const float* source_;
  int64_t width_;
  Segments segments_;
  float* out_;
  int columns_ = 1;  // A tile is this many Packs wide.
  int64_t tiles_across_;
  int64_t tile_segments_;
};

}  // namespace gradmesh::kernels::grid

#endif  // GRADMESH_WORKER_KERNELS_GRID_ROWS_H_
