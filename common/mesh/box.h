#ifndef GRADMESH_COMMON_MESH_BOX_H_
#define GRADMESH_COMMON_MESH_BOX_H_

#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

namespace gradmesh {

inline int64_t Product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Part `part` of `total` things. Earlier parts get one more where they do not divide.
Range EvenShare(int64_t total, int64_t parts, int64_t part);

// A rectangular part of an array. It may be empty.
struct Box {
  std::vector<int64_t> offset;
  std::vector<int64_t> shape;

  static Box Whole(std::span<const int64_t> shape);

  int64_t elements() const { return Product(shape); }
  bool operator==(const Box&) const = default;
};

// The equally long stretches of a row-major array that a box is made of, in order.
class Runs {
 public:
  Runs(std::span<const int64_t> array_shape, const Box& box);

  int64_t count() const { return count_; }
  int64_t length() const { return length_; }
  // The position in the array of the first element of a run.
  int64_t Start(int64_t run) const;

 private:
  struct Step {
    int64_t count;
    int64_t stride;
  };

  int64_t first_ = 0;
  int64_t count_ = 1;
  int64_t length_ = 1;
  std::vector<Step> steps_;  // Innermost first.
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_MESH_BOX_H_
