#ifndef GRADMESH_WORKER_KERNELS_ID_INDEX_H_
#define GRADMESH_WORKER_KERNELS_ID_INDEX_H_

#include <cstdint>
#include <span>
#include <vector>

namespace gradmesh::kernels {

// A list of ids, grouped by id. It is made on the host, ahead of the step where it can be.
struct IdIndex {
  static IdIndex Of(std::span<const int64_t> ids);

  // Ascending.
  std::vector<int64_t> distinct;
  // distinct[i] is at the list positions positions[offsets[i]] up to positions[offsets[i + 1] - 1],
  // which ascend.
  std::vector<int64_t> offsets;
  std::vector<int64_t> positions;
  // For each position of the list, the i of its id.
  std::vector<int64_t> groups;
};

}  // namespace gradmesh::kernels

#endif  // GRADMESH_WORKER_KERNELS_ID_INDEX_H_
