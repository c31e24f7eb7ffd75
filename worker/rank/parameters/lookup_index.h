#ifndef GRADMESH_WORKER_RANK_PARAMETERS_LOOKUP_INDEX_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_LOOKUP_INDEX_H_

#include <cstdint>
#include <span>
#include <vector>

#include "worker/data/column.h"
#include "worker/rank/device/device.h"

namespace gradmesh::rank {

// Gathers rows of a matrix and sums them in segments, like an embedding bag; see kernels::Segments.
// Without `offsets` it is a plain gather.
struct RowSums {
  at::Tensor Of(const Device& device, const at::Tensor& matrix) const;

  at::Tensor rows;
  at::Tensor offsets;
  at::Tensor weights;
};

// Says which rows of an embedding table a batch reads, and how they make up the result. It does not
// depend on the table's values, so for ids from the data it is built ahead of the step.
struct LookupIndex {
  // Builds the index of a lookup, whose result has one row for each id.
  static LookupIndex Lookup(const Device& device, std::span<const int64_t> ids);
  // Builds the index of a sparse matrix times the table, whose result has one weighted sum for each
  // row of `matrix`.
  static LookupIndex Product(const Device& device, data::SparseRows matrix);

  // The distinct ids ascend, and stay on the host.
  std::vector<int64_t> distinct;
  // These two compute the result from the whole table, or from only its distinct rows.
  RowSums from_table;
  RowSums from_distinct;
  // This computes the gradient of the distinct rows from that of the result.
  RowSums to_distinct;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_LOOKUP_INDEX_H_
