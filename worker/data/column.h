#ifndef GRADMESH_WORKER_DATA_COLUMN_H_
#define GRADMESH_WORKER_DATA_COLUMN_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/data.pb.h"
#include "worker/data/prepared_files.h"

namespace gradmesh::data {

// Some rows of a sparse feature, in compressed form.
struct SparseRows {
  std::vector<int64_t> offsets;
  std::vector<int64_t> indices;
  std::vector<float> weights;
};

// One prepared feature of one split, mapped into memory.
class Column {
 public:
  static absl::StatusOr<Column> Open(const FeatureFiles& files, Split split, int64_t rows,
                                     const v1::FeatureSummary& summary);

  const v1::FeatureSummary& summary() const { return summary_; }

  // Whether RowShape depends on the rows.
  bool is_ragged() const { return summary_.lengths_key() != 0; }
  // The shape that each row has in a batch of these rows.
  std::vector<int64_t> RowShape(std::span<const int64_t> batch) const;

  // Writes `row_elements` values for each row, padded at the end: float32 numbers or int64 ids.
  void ReadDense(std::span<const int64_t> rows, int64_t row_elements, void* out) const;
  SparseRows ReadSparse(std::span<const int64_t> rows) const;

 private:
  using Mapping = std::shared_ptr<const std::string_view>;

  template <typename T>
  static const T* Items(const Mapping& mapping) {
    return reinterpret_cast<const T*>(mapping->data());
  }

  template <typename T>
  void Read(std::span<const int64_t> rows, int64_t row_elements, T* out) const;

  v1::FeatureSummary summary_;
  Mapping values_;
  Mapping offsets_;  // Null if all rows have the same number of values.
  Mapping weights_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_COLUMN_H_
