#ifndef GRADMESH_WORKER_RANK_PARAMETERS_BOX_PACKER_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_BOX_PACKER_H_

#include <span>
#include <vector>

#include "ATen/core/Tensor.h"
#include "common/base/box.h"

namespace gradmesh::rank {

// Packs boxes of an array, one for each peer, into the ranges of one flat buffer, as a collective
// takes them. If every box is contiguous, the array itself is that buffer and nothing is copied.
class BoxPacker {
 public:
  BoxPacker(std::span<const int64_t> shape, std::vector<Box> boxes);

  // Returns each box's range of the buffer, in elements.
  const std::vector<Range>& ranges() const { return ranges_; }

  at::Tensor Pack(const at::Tensor& array) const;
  // BufferFor returns a buffer to receive into, and Unpack then copies its boxes into `array`.
  at::Tensor BufferFor(const at::Tensor& array) const;
  void Unpack(const at::Tensor& buffer, const at::Tensor& array) const;

 private:
  at::Tensor InBuffer(const at::Tensor& buffer, size_t piece) const;

  std::vector<Box> boxes_;
  std::vector<Range> ranges_;
  bool in_place_ = true;
};

// Returns a view of one box of `array`.
at::Tensor InArray(at::Tensor array, const Box& box);

// Multiplies the ranges' bounds by `factor`, for example to turn elements into bytes.
std::vector<Range> Scaled(std::span<const Range> ranges, int64_t factor);

// Returns adjacent ranges of these sizes, from 0 on.
std::vector<Range> Consecutive(std::span<const int64_t> sizes);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_BOX_PACKER_H_
