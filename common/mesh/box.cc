#include "common/mesh/box.h"

#include <algorithm>

namespace gradmesh {

Range EvenShare(int64_t total, int64_t parts, int64_t part) {
  const auto start = [&](int64_t i) { return i * (total / parts) + std::min(i, total % parts); };
  return {start(part), start(part + 1)};
}

Box Box::Whole(std::span<const int64_t> shape) {
  return {std::vector<int64_t>(shape.size()), {shape.begin(), shape.end()}};
}

Runs::Runs(std::span<const int64_t> array_shape, const Box& box) {
  int64_t stride = 1;
  for (int64_t d = std::ssize(array_shape) - 1; d >= 0; --d) {
    first_ += box.offset[d] * stride;
    const bool whole_so_far = steps_.empty() && length_ == stride;
    if (whole_so_far) {
      length_ *= box.shape[d];
    } else {
      steps_.push_back({box.shape[d], stride});
      count_ *= box.shape[d];
    }
    stride *= array_shape[d];
  }
  if (length_ == 0) count_ = 0;
}

int64_t Runs::Start(int64_t run) const {
  int64_t start = first_;
  for (const Step& step : steps_) {
    start += run % step.count * step.stride;
    run /= step.count;
  }
  return start;
}

}  // namespace gradmesh
