#ifndef GRADMESH_WORKER_RANK_PARAMETERS_ROW_USE_H_
#define GRADMESH_WORKER_RANK_PARAMETERS_ROW_USE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "worker/data/column.h"
#include "worker/rank/device/device.h"

namespace gradmesh::rank {

// Sums of rows of a matrix; see kernels::Segments. With no offsets, each entry stands alone.
struct RowSums {
  at::Tensor Of(const Device& device, const at::Tensor& matrix) const;

  at::Tensor rows;
  at::Tensor offsets;
  at::Tensor weights;
};

// Which rows of a table a batch reads, and how. It does not depend on the table's values, so for
// ids that come from the data it is made ahead of the step.
struct RowUse {
  // One row for each id.
  static RowUse Lookup(const Device& device, std::span<const int64_t> ids);
  // One weighted sum for each row of a sparse matrix.
  static RowUse Product(const Device& device, data::SparseRows matrix);

  // Ascending, on the host.
  std::vector<int64_t> distinct;
  // The result, from the whole table or from its distinct rows.
  RowSums from_table;
  RowSums from_distinct;
  // The gradient of the distinct rows, from that of the result.
  RowSums to_distinct;
};

}  // namespace gradmesh::rank

#endif  // GRADMESH_WORKER_RANK_PARAMETERS_ROW_USE_H_
