// The intermediate form of a feature, between the parsing of a block and the writing of its rows.

#ifndef GRADMESH_WORKER_DATA_FEATURES_FEATURE_CHUNK_H_
#define GRADMESH_WORKER_DATA_FEATURES_FEATURE_CHUNK_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "common/base/box.h"
#include "worker/data/prepared_files.h"

namespace gradmesh::data {

// Says whether a row holds a single value or a list.
struct RowForm {
  // A form of kNested + i is a list of lists, whose items have the shape FeatureChunk::shapes[i].
  enum : int32_t { kSingle, kEmptyList, kFlatList, kNested };
};

// The values of one feature in one block of rows, flattened. Its words point into the block.
struct FeatureChunk {
  Range ValuesOf(int64_t row) const { return {row == 0 ? 0 : ends[row - 1], ends[row]}; }
  int64_t size() const { return std::ssize(numbers) + std::ssize(words); }
  // Returns the shape of each item of a list of this form, which is empty unless the list is
  // nested.
  std::span<const int64_t> ItemShape(int32_t form) const {
    return form < RowForm::kNested ? std::span<const int64_t>() : shapes[form - RowForm::kNested];
  }

  void Clear() {
    ends.clear();
    forms.clear();
    shapes.clear();
    numbers.clear();
    words.clear();
    indices.clear();
    is_masked.clear();
  }

  // For each row, `ends` has the end of its values and `forms` has its RowForm.
  std::vector<int64_t> ends;
  std::vector<int32_t> forms;
  std::vector<std::vector<int64_t>> shapes;
  // A feature has either numbers or words.
  std::vector<double> numbers;
  std::vector<std::string_view> words;
  // A sparse feature has an index for each of its numbers. The words of an image or audio feature
  // are files, and it has two sizes for each of them here.
  std::vector<int64_t> indices;
  // For each word of a label, whether its losses mask it. The list is empty for other features.
  std::vector<bool> is_masked;
};

// The split that each row of a block goes to. A bad row has none.
using RowSplits = std::vector<std::optional<Split>>;

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_FEATURE_CHUNK_H_
