#include "common/mesh/box.h"

#include <algorithm>

#include "absl/log/absl_check.h"

namespace gradmesh {

Range EvenShare(int64_t total, int64_t parts, int64_t part) {
  const auto start = [&](int64_t i) { return i * (total / parts) + std::min(i, total % parts); };
  return {start(part), start(part + 1)};
}

std::vector<Range> EvenShares(int64_t total, int parts) {
  std::vector<Range> shares(parts);
  for (int part = 0; part < parts; ++part) shares[part] = EvenShare(total, parts, part);
  return shares;
}

Box Box::Whole(std::span<const int64_t> shape) {
  return {std::vector<int64_t>(shape.size()), {shape.begin(), shape.end()}};
}

Runs::Runs(std::span<const int64_t> array_shape, const Box& box) {
  int64_t stride = 1;
  for (int64_t d = std::ssize(array_shape) - 1; d >= 0; --d) {
    first_ += box.offset[d] * stride;
    Step* const inner = step_count_ == 0 ? nullptr : &steps_[step_count_ - 1];
    if (inner == nullptr && length_ == stride) {
      length_ *= box.shape[d];
    } else if (inner != nullptr && inner->count * inner->stride == stride) {
      inner->count *= box.shape[d];
    } else if (box.shape[d] != 1) {
      ABSL_CHECK_LT(step_count_, kMostSteps);
      steps_[step_count_++] = {box.shape[d], stride};
    }
    stride *= array_shape[d];
  }
  count_ = length_ == 0 ? 0 : box.elements() / length_;
}

}  // namespace gradmesh
