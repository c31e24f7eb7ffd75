// Reads prepared data: ranks gather the rows of each batch from these columns.

#ifndef GRADMESH_WORKER_DATA_COLUMN_H_
#define GRADMESH_WORKER_DATA_COLUMN_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/box.h"
#include "gradmesh/v1/data.pb.h"
#include "gradmesh/v1/job.pb.h"
#include "worker/data/prepared_files.h"

namespace gradmesh::data {

class CheckedFile;
class PreparedFolder;

// Some rows of a sparse feature, in CSR form.
struct SparseRows {
  std::vector<int64_t> offsets;
  std::vector<int64_t> indices;
  std::vector<float> weights;
};

// One prepared feature of the training or the evaluation split. Its const methods are thread-safe,
// and do not check row numbers. Errors are as in common/job/prepared_manifest.h.
class Column {
 public:
  // A mask or a shifted feature has no files of its own, and reads those of its source.
  static absl::StatusOr<Column> Open(PreparedFolder& folder, const v1::DataSpec& spec,
                                     const v1::DataSummary& data, const std::string& name,
                                     Split split);

  const v1::FeatureSummary& summary() const { return summary_; }

  // Returns whether rows differ in length, so that RowShape depends on the batch.
  bool is_ragged() const { return summary_.lengths_key() != 0; }
  // Returns the length of each row's outermost list, without padding.
  absl::StatusOr<std::vector<int64_t>> Lengths(std::span<const int64_t> rows) const;
  absl::StatusOr<int64_t> Length(int64_t row) const;
  // Returns the shape that each row is padded to in a batch of these rows.
  absl::StatusOr<std::vector<int64_t>> RowShape(std::span<const int64_t> batch) const;

  // Writes `row_elements` values for each row, padded at the end: numbers in the type that the
  // summary names, or int64 ids. `row_elements` must be enough for the longest of the rows.
  absl::Status ReadDense(std::span<const int64_t> rows, int64_t row_elements, void* out) const;
  absl::StatusOr<SparseRows> ReadSparse(std::span<const int64_t> rows) const;
  // Returns the row's file. This is the only way to read an image or audio feature.
  absl::StatusOr<std::string> ReadMediaFile(int64_t row) const;

 private:
  // Returns where each row lies among the values. No row may have more than `most_values`.
  absl::StatusOr<std::vector<Range>> RangesOf(std::span<const int64_t> rows,
                                              int64_t most_values) const;

  template <typename T>
  absl::Status Read(std::span<const int64_t> rows, int64_t row_elements, T* out) const;

  absl::Status Derive(std::span<const int64_t> rows, int64_t row_elements, int64_t* out) const;

  v1::Feature feature_;
  v1::FeatureSummary summary_;
  // A mask keeps its source's pad value here, to recognise the padding.
  int64_t pad_value_ = 0;
  int64_t item_elements_ = 1;
  int64_t value_count_ = 0;
  std::shared_ptr<const CheckedFile> values_;
  // The offsets are null unless rows are lists or sparse vectors.
  std::shared_ptr<const CheckedFile> offsets_;
  std::shared_ptr<const CheckedFile> weights_;
  // The extents are null unless rows are image or sound files.
  std::shared_ptr<const CheckedFile> extents_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_COLUMN_H_
