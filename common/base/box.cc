#include "common/base/box.h"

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

Box Box::Within(const Box& outer) const {
  Box moved = *this;
  for (size_t d = 0; d < offset.size(); ++d) moved.offset[d] -= outer.offset[d];
  return moved;
}

Box Overlap(const Box& a, const Box& b) {
  Box common = a;
  for (size_t d = 0; d < a.shape.size(); ++d) {
    common.offset[d] = std::max(a.offset[d], b.offset[d]);
    const int64_t end = std::min(a.offset[d] + a.shape[d], b.offset[d] + b.shape[d]);
    common.shape[d] = std::max<int64_t>(0, end - common.offset[d]);
  }
  return common;
}

std::vector<Box> BoxesOf(const Box& box, Range elements) {
  std::vector<Box> boxes;
  for (; elements.size() > 0; elements.begin += boxes.back().elements()) {
    // The next box extends as far as it can along the outermost dimension in which a whole item
    // starts here and fits.
    Box next = box;
    int64_t item = box.elements();
    for (size_t d = 0; d < box.shape.size(); ++d) {
      item /= box.shape[d];
      const int64_t index = elements.begin / item % box.shape[d];
      const bool fits = elements.begin % item == 0 && item <= elements.size();
      next.offset[d] += index;
      next.shape[d] = fits ? std::min(box.shape[d] - index, elements.size() / item) : 1;
      if (fits) break;
    }
    boxes.push_back(std::move(next));
  }
  return boxes;
}

std::vector<Box> Slabs(const Box& box) {
  constexpr int64_t kSlabElements = 1 << 20;
  std::vector<Box> slabs;
  for (int64_t at = 0; at < box.elements(); at += kSlabElements) {
    const std::vector<Box> more = BoxesOf(box, {at, std::min(box.elements(), at + kSlabElements)});
    slabs.insert(slabs.end(), more.begin(), more.end());
  }
  return slabs;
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
