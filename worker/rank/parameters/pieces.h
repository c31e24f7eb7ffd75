#ifndef GRADMESH_WORKER_RANK_PARAMETERS_PIECES_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_PIECES_H_

#include <span>
#include <vector>

#include "ATen/core/Tensor.h"
#include "common/base/box.h"

namespace gradmesh::rank {

// Boxes of an array, one for each peer, as the ranges of one buffer that a communicator takes.
// Where every box is contiguous, the array itself is that buffer and nothing is copied.
class BoxPacker {
 public:
  BoxPacker(std::span<const int64_t> shape, std::vector<Box> boxes);

  // In elements.
  const std::vector<Range>& ranges() const { return ranges_; }

  at::Tensor Pack(const at::Tensor& array) const;
  // A buffer to receive into, and the step that then completes `array`.
  at::Tensor BufferFor(const at::Tensor& array) const;
  void Unpack(const at::Tensor& buffer, const at::Tensor& array) const;

 private:
  at::Tensor InBuffer(const at::Tensor& buffer, size_t piece) const;

  std::vector<Box> boxes_;
  std::vector<Range> ranges_;
  bool in_place_ = true;
};

// A view of one box.
at::Tensor InArray(at::Tensor array, const Box& box);

std::vector<Range> Scaled(std::span<const Range> ranges, int64_t factor);

// Ranges of these sizes, one after the other.
std::vector<Range> Consecutive(std::span<const int64_t> sizes);

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_PIECES_H_
