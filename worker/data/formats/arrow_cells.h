// Converts between cells and Arrow's arrays, with no loss in either direction.

#ifndef GRADMESH_WORKER_DATA_FORMATS_ARROW_CELLS_H_
#define GRADMESH_WORKER_DATA_FORMATS_ARROW_CELLS_H_

#include <cstdint>
#include <memory>
#include <span>

#include "arrow/result.h"
#include "arrow/type_fwd.h"
#include "worker/data/formats/row_block.h"

namespace gradmesh::data {

// The cell may point into the array and into the block.
Cell CellAt(const arrow::Array& array, int64_t index, RowBlock& block);

// Builds an array of the cells. Cells of several kinds give a union array.
arrow::Result<std::shared_ptr<arrow::Array>> ArrayOf(std::span<const Cell> cells);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_ARROW_CELLS_H_
