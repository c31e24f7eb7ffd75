// Decodes NumPy's .npy arrays, of which an .npz file holds one for each column.

#ifndef GRADMESH_WORKER_DATA_FORMATS_NPY_H_
#define GRADMESH_WORKER_DATA_FORMATS_NPY_H_

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/data/formats/row_block.h"

namespace gradmesh::data {

// The type and shape that an array's header states. The first dimension holds the rows.
struct NpyArray {
  // `header` is the text of the header's Python dictionary.
  static absl::StatusOr<NpyArray> Parse(std::string_view header);

  int64_t row_bytes() const { return row_elements * element_bytes; }
  // Returns one of the `count` rows that `bytes` holds in the array's own memory order.
  Cell RowAt(std::string_view bytes, int64_t count, int64_t row, RowBlock& block) const;

  char kind = 'f';  // This is NumPy's dtype.kind.
  int64_t element_bytes = 0;
  bool is_big_endian = false;
  // If true, the array is in Fortran order, as the values of a pandas DataFrame often are.
  bool is_by_columns = false;
  int64_t rows = 0;
  std::vector<int64_t> row_shape;
  int64_t row_elements = 1;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_NPY_H_
