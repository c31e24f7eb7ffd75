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

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  GM_HOST_DEVICE int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Part `part` of `total` things. Earlier parts get one more where they do not divide.
Range EvenShare(int64_t total, int64_t parts, int64_t part);
std::vector<Range> EvenShares(int64_t total, int parts);

// A rectangular part of an array. It may be empty.
struct Box {
  std::vector<int64_t> offset;
  std::vector<int64_t> shape;

  static Box Whole(std::span<const int64_t> shape);

  int64_t elements() const { return Product(shape); }
  // The same elements, counted from the corner of `outer`.
  Box Within(const Box& outer) const;
  bool operator==(const Box&) const = default;
};

Box Overlap(const Box& a, const Box& b);

// The boxes that some consecutive elements of a box are made of, in order.
std::vector<Box> BoxesOf(const Box& box, Range elements);

// Consecutive parts of a box that are small enough to copy and convert.
std::vector<Box> Slabs(const Box& box);

// The equally long stretches of a row-major array that a box is made of, in order.
class Runs {
 public:
  Runs(std::span<const int64_t> array_shape, const Box& box);

  GM_HOST_DEVICE int64_t count() const { return count_; }
  GM_HOST_DEVICE int64_t length() const { return length_; }

  // The position in the array of the first element of a run.
  GM_HOST_DEVICE int64_t Start(int64_t run) const {
    int64_t start = first_;
    for (int i = 0; i < step_count_; ++i) {
      start += run % steps_[i].count * steps_[i].stride;
      run /= steps_[i].count;
    }
    return start;
  }

 private:
  // It takes one for each dimension that the box cuts, and layouts cut few.
  static constexpr int kMostSteps = 8;

  struct Step {
    int64_t count;
    int64_t stride;
  };

  int64_t first_ = 0;
  int64_t count_ = 1;
  int64_t length_ = 1;
  int step_count_ = 0;
  Step steps_[kMostSteps] = {};  // Innermost first.
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_BASE_BOX_H_
