// A block of parsed rows, which is the unit of work between the format readers and the encoders.

#ifndef GRADMESH_WORKER_DATA_FORMATS_ROW_BLOCK_H_
#define GRADMESH_WORKER_DATA_FORMATS_ROW_BLOCK_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <memory_resource>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "worker/data/formats/cell.h"
#include "worker/data/formats/numbers.h"

namespace gradmesh::data {

// These limit a row in any format: its bytes, its nested lists and its columns.
inline constexpr int64_t kLongestRow = 64'000'000;
inline constexpr int kDeepestNesting = 16;
inline constexpr int kMostColumns = 100'000;

// The properties that all the rows of a file share.
struct FileFacts {
  // Returns "PATH:LINE", or "PATH: row N" for a format without lines.
  std::string Place(int64_t line) const {
    return absl::StrCat(Printable(path), has_lines ? ":" : ": row ", line);
  }

  std::string path;
  bool has_lines = true;
  // The columns that are read, by the names under which they were asked for.
  std::vector<std::string> columns;
  // The positions of the columns that hold a tokenizer's ids, to which data.missing_values does not
  // apply.
  std::set<size_t> token_columns;
  NumberMarks marks;
  // The decimal mark that the file's first numbers show beyond doubt, or empty if they show none.
  std::string shown_mark;
  // The number that this format gives the first index of a sparse vector.
  int64_t first_index = 0;
};

// Consecutive rows of one file, with a cell for each wanted column. Bad rows stay in the block, and
// are listed in faults(). One thread at a time may use a block, and `file` must outlive it.
class RowBlock {
 public:
  explicit RowBlock(const FileFacts& file) : file_(file), width_(file.columns.size()) {}

  const FileFacts& file() const { return file_; }
  int64_t rows() const { return std::ssize(lines_); }
  // Returns the line on which a row starts.
  int64_t line(int64_t row) const { return lines_[row]; }
  std::span<Cell> cells(int64_t row) { return {cells_.data() + row * width_, width_}; }
  std::string Place(int64_t row, int column) const {
    return absl::StrCat(file_.Place(line(row)), ": column ", Quoted(file_.columns[column]));
  }

  // Appends a row of missing cells, and returns them. The span is valid until the next AddRow.
  std::span<Cell> AddRow(int64_t line) {
    lines_.push_back(line);
    cells_.resize(cells_.size() + width_);
    return cells(rows() - 1);
  }
  // Appends a row of another block of the same file, into which its cells still point.
  void AddRowOf(const RowBlock& other, int64_t row) {
    std::copy_n(other.cells_.begin() + row * width_, width_, AddRow(other.line(row)).begin());
    if (other.is_empty(row)) MarkEmpty(rows() - 1);
    if (other.faults_.contains(row)) faults_[rows() - 1] = other.faults_.at(row);
  }
  void RemoveLastRow() {
    lines_.pop_back();
    cells_.resize(cells_.size() - width_);
  }

  // Marks a row that has no value in any column. Rows must be marked in ascending order.
  void MarkEmpty(int64_t row) { empty_rows_.push_back(row); }
  bool is_empty(int64_t row) const { return std::ranges::binary_search(empty_rows_, row); }

  // Returns the bad rows, each with the message of its first fault.
  const std::map<int64_t, std::string>& faults() const { return faults_; }
  void Reject(int64_t row, const absl::Status& fault) {
    faults_.try_emplace(row, absl::StrCat(file_.Place(line(row)), ": ", fault.message()));
  }
  void Reject(int64_t row, int column, const absl::Status& fault) {
    faults_.try_emplace(row, absl::StrCat(Place(row, column), ": ", fault.message()));
  }

  // Copies data into the block's arena, where it stays valid until Clear.
  template <typename T>
  std::span<const T> Keep(std::span<const T> items) {
    T* const copy = static_cast<T*>(memory_.allocate(items.size_bytes() + 1, alignof(T)));
    std::ranges::uninitialized_copy(items, std::span(copy, items.size()));
    return {copy, items.size()};
  }
  std::string_view Keep(std::string_view text) { return {Keep<char>(text).data(), text.size()}; }

  void Clear() {
    lines_.clear();
    cells_.clear();
    empty_rows_.clear();
    faults_.clear();
    memory_.release();
  }

 private:
  const FileFacts& file_;
  const size_t width_;
  std::vector<int64_t> lines_;
  std::vector<Cell> cells_;
  std::vector<int64_t> empty_rows_;
  std::map<int64_t, std::string> faults_;
  std::pmr::monotonic_buffer_resource memory_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_ROW_BLOCK_H_
