#ifndef GRADMESH_WORKER_DATA_FEATURES_PIECE_H_
#define GRADMESH_WORKER_DATA_FEATURES_PIECE_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "common/base/box.h"
#include "worker/data/prepared_files.h"

namespace gradmesh::data {

// What one row holds.
struct RowForm {
  // These three, and from kNested on lists of lists.
  enum : int32_t { kSingle, kEmptyList, kFlatList, kNested };
};

// The values of one feature in one block of rows.
struct Piece {
  Range ValuesOf(int64_t row) const { return {row == 0 ? 0 : ends[row - 1], ends[row]}; }
  int64_t size() const { return std::ssize(numbers) + std::ssize(words); }
  // That of each item, for a form that is a list.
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

  // For each row.
  std::vector<int64_t> ends;
  std::vector<int32_t> forms;
  std::vector<std::vector<int64_t>> shapes;
  // A feature has one of these two.
  std::vector<double> numbers;
  std::vector<std::string_view> words;
  // Of a sparse feature, beside its numbers.
  std::vector<int64_t> indices;
  // For each word of a label, whether its losses mask it. The list is empty for other features.
  std::vector<bool> is_masked;
};

// For each row of a block, where it goes. A bad row goes nowhere.
using Fates = std::vector<std::optional<Split>>;

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FEATURES_PIECE_H_
