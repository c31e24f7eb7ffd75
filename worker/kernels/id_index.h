#ifndef GRADMESH_WORKER_KERNELS_ID_INDEX_H_
#define GRADMESH_WORKER_KERNELS_ID_INDEX_H_

#include <cstdint>
#include <span>
#include <vector>

namespace gradmesh::kernels {

// Groups the positions of a list by id, like torch.unique with its inverse. It is built on the
// host, ahead of the step where possible.
struct IdIndex {
  static IdIndex Of(std::span<const int64_t> ids);

  // The distinct ids ascend.
  std::vector<int64_t> distinct;
  // distinct[i] is at the list positions positions[offsets[i]] up to positions[offsets[i + 1] - 1],
  // which ascend.
  std::vector<int64_t> offsets;
  std::vector<int64_t> positions;
  // The id at position p of the list is distinct[groups[p]].
  std::vector<int64_t> groups;
};

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_ID_INDEX_H_
