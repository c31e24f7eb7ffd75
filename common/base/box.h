// Index arithmetic for shards: ranges, rectangular parts of row-major arrays, and their layout in
// memory. All offsets and sizes count elements, not bytes.

#ifndef GRADMESH_COMMON_BASE_BOX_H_
#define GRADMESH_COMMON_BASE_BOX_H_

#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "common/base/host_device.h"

namespace gradmesh {

inline int64_t Product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

GM_HOST_DEVICE int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The half-open interval [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  GM_HOST_DEVICE int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Splits `total` items into `parts` consecutive ranges and returns the one numbered `part`. If the
// split is uneven, the earlier ranges get one item more.
Range EvenShare(int64_t total, int64_t parts, int64_t part);
std::vector<Range> EvenShares(int64_t total, int parts);

// A rectangular slice of an array, such as one rank's shard of a tensor. It may be empty.
struct Box {
  std::vector<int64_t> offset;
  std::vector<int64_t> shape;

  static Box Whole(std::span<const int64_t> shape);

  int64_t elements() const { return Product(shape); }
  // Returns the same elements, with the offset counted from the corner of `outer`.
  Box Within(const Box& outer) const;
  bool operator==(const Box&) const = default;
};

// Returns the intersection of two boxes with the same number of dimensions.
Box Overlap(const Box& a, const Box& b);

// Returns the boxes that cover a range of the flattened elements of `box`, in order.
std::vector<Box> BoxesOf(const Box& box, Range elements);

// Cuts a box into consecutive parts of at most 2^20 elements, so that it can be copied or converted
// with a small buffer.
std::vector<Box> Slabs(const Box& box);

// The contiguous runs that a box occupies in a row-major array, in order. All runs have the same
// length. The object holds no pointers, so it can be passed to a CUDA kernel.
class Runs {
 public:
  Runs(std::span<const int64_t> array_shape, const Box& box);

  GM_HOST_DEVICE int64_t count() const { return count_; }
  GM_HOST_DEVICE int64_t length() const { return length_; }

  // Returns the flat index in the array of a run's first element.
  GM_HOST_DEVICE int64_t Start(int64_t run) const {
    int64_t start = first_;
    for (int i = 0; i < step_count_; ++i) {
      start += run % steps_[i].count * steps_[i].stride;
      run /= steps_[i].count;
    }
    return start;
  }

 private:
  // Each dimension that the box cuts needs a step, and layouts cut only a few.
  static constexpr int kMostSteps = 8;

  struct Step {
    int64_t count;
    int64_t stride;
  };

  int64_t first_ = 0;
  int64_t count_ = 1;
  int64_t length_ = 1;
  int step_count_ = 0;
  Step steps_[kMostSteps] = {};  // The innermost comes first.
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_BOX_H_
