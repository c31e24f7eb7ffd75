#include "worker/rank/parameters/box_packer.h"

namespace gradmesh::rank {

at::Tensor InArray(at::Tensor array, const Box& box) {
  for (int d = 0; d < std::ssize(box.shape); ++d) {
    array = array.narrow(d, box.offset[d], box.shape[d]);
  }
  return array;
}

BoxPacker::BoxPacker(std::span<const int64_t> shape, std::vector<Box> boxes)
    : boxes_(std::move(boxes)) {
  std::vector<int64_t> sizes;
  for (const Box& box : boxes_) {
    const Runs runs(shape, box);
    in_place_ &= runs.count() <= 1;
    const int64_t start = runs.count() == 0 ? 0 : runs.Start(0);
    ranges_.push_back({start, start + box.elements()});
    sizes.push_back(box.elements());
  }
  if (!in_place_) ranges_ = Consecutive(sizes);
}

at::Tensor BoxPacker::Pack(const at::Tensor& array) const {
  if (in_place_) return array.contiguous();
  at::Tensor buffer = BufferFor(array);
  for (size_t i = 0; i < boxes_.size(); ++i) InBuffer(buffer, i).copy_(InArray(array, boxes_[i]));
  return buffer;
}

at::Tensor BoxPacker::BufferFor(const at::Tensor& array) const {
  return in_place_ ? array : array.new_empty({ranges_.back().end});
}

void BoxPacker::Unpack(const at::Tensor& buffer, const at::Tensor& array) const {
  if (in_place_) return;
  for (size_t i = 0; i < boxes_.size(); ++i) InArray(array, boxes_[i]).copy_(InBuffer(buffer, i));
}

at::Tensor BoxPacker::InBuffer(const at::Tensor& buffer, size_t piece) const {
  return buffer.narrow(0, ranges_[piece].begin, ranges_[piece].size()).view(boxes_[piece].shape);
}

std::vector<Range> Scaled(std::span<const Range> ranges, int64_t factor) {
  std::vector<Range> scaled;
  scaled.reserve(ranges.size());
  for (const Range& range : ranges) scaled.push_back({range.begin * factor, range.end * factor});
  return scaled;
}

std::vector<Range> Consecutive(std::span<const int64_t> sizes) {
  std::vector<Range> ranges;
  ranges.reserve(sizes.size());
  int64_t end = 0;
  for (const int64_t size : sizes) {
    ranges.push_back({end, end + size});
    end += size;
  }
  return ranges;
}

}  // namespace gradmesh::rank
