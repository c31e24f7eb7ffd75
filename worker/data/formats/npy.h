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

// What the header of a NumPy array says. Its first dimension holds the rows.
struct NpyArray {
  // `header` is the text of its dictionary.
  static absl::StatusOr<NpyArray> Parse(std::string_view header);

  int64_t row_bytes() const { return row_elements * element_bytes; }
  // One of the `count` rows that `bytes` holds, in the array's own order.
  Cell RowAt(std::string_view bytes, int64_t count, int64_t row, RowBlock& block) const;

  char kind = 'f';  // As in NumPy.
  int64_t element_bytes = 0;
  bool is_big_endian = false;
  // The first dimension changes fastest, as in the values of a pandas table.
  bool is_by_columns = false;
  int64_t rows = 0;
  std::vector<int64_t> row_shape;
  int64_t row_elements = 1;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_NPY_H_
