#include "worker/data/features/encoder.h"

#include <cmath>
#include <limits>

#include "absl/strings/escaping.h"
#include "common/base/status.h"

namespace gradmesh::data {
namespace {

std::string_view Within(std::string_view text, char open, char close) {
  const bool is_enclosed = text.size() > 1 && text.front() == open && text.back() == close;
  return is_enclosed ? text.substr(1, text.size() - 2) : text;
}

// Returns the end of the quoted string that the text starts with, or 0 if there is none.
size_t EndOfQuoted(std::string_view text) {
  const size_t open = text.find_first_not_of(' ');
  if (open == std::string_view::npos || (text[open] != '\'' && text[open] != '"')) return 0;
  for (size_t at = open + 1; at < text.size(); at += text[at] == '\\' ? 2 : 1) {
    if (text[at] == text[open]) return at + 1;
  }
  return 0;
}

std::string_view Unquoted(std::string_view item, RowBlock& block) {
  item = Trimmed(item);
  if (item.empty() || EndOfQuoted(item) != item.size()) return item;
  item = item.substr(1, item.size() - 2);
  std::string plain;
  return absl::CUnescape(item, &plain) && IsUtf8(plain) ? block.Keep(plain) : item;
}

// Splits a text cell at a separator. It also takes a list as Python prints it, such as ['a', 'b'].
Cell SplitIntoList(const Cell& cell, const std::string& separator, RowBlock& block) {
  if (!cell.is_text()) return Cell::List(block.Keep<Cell>({&cell, cell.is_missing() ? 0U : 1U}));
  std::string_view text = Within(cell.text(), '[', ']');
  const bool is_printed = text.size() < cell.text().size();
  // Spaces come in runs, and a list may end in its separator.
  const bool drops_empty = Trimmed(separator).empty();
  std::vector<Cell> items;
  for (bool is_last = false; !is_last;) {
    const size_t end = text.find(separator, is_printed ? EndOfQuoted(text) : 0);
    is_last = end == std::string_view::npos;
    const std::string_view written = text.substr(0, end);
    const Cell item = Cell::Text(is_printed ? Unquoted(written, block) : written);
    if (!item.is_missing() || !(drops_empty || is_last)) items.push_back(item);
    if (!is_last) text.remove_prefix(end + separator.size());
  }
  return Cell::List(block.Keep<Cell>(items));
}

}  // namespace

void Encoder::Read(RowBlock& block, FeatureChunk& chunk) const {
  const bool has_separator = setup_.feature.has_separator();
  const bool is_one_value = !setup_.feature.columns().empty();
  for (int64_t row = 0; row < block.rows(); ++row) {
    int32_t form = RowForm::kSingle;
    for (const int column : setup_.columns) {
      Cell cell = block.cells(row)[column];
      if (has_separator && !cell.is_list()) {
        cell = SplitIntoList(cell, setup_.feature.separator(), block);
        cell = setup_.missing_values.Cleared(cell, block);
      }
      if (is_one_value) {
        const absl::Status status = ReadValue(cell, block, chunk);
        if (!status.ok()) block.Reject(row, column, status);
      } else if (const absl::StatusOr<int32_t> read = ReadCell(cell, block, chunk); read.ok()) {
        form = *read;
      } else {
        block.Reject(row, column, read.status());
      }
    }
    chunk.forms.push_back(form);
    chunk.ends.push_back(chunk.size());
  }
}

absl::StatusOr<int32_t> Encoder::ReadCell(const Cell& cell, RowBlock& block,
                                          FeatureChunk& chunk) const {
  if (!cell.is_list()) {
    GM_RETURN_IF_ERROR(ReadValue(cell, block, chunk));
    return RowForm::kSingle;
  }
  if (cell.items().empty()) return RowForm::kEmptyList;
  std::vector<int64_t> shape;
  for (Cell inner = cell.items()[0]; inner.is_list() && !inner.items().empty();
       inner = inner.items()[0]) {
    shape.push_back(std::ssize(inner.items()));
  }
  for (const Cell& item : cell.items()) GM_RETURN_IF_ERROR(ReadItem(item, shape, block, chunk));
  if (shape.empty()) return RowForm::kFlatList;
  if (chunk.shapes.empty() || chunk.shapes.back() != shape) chunk.shapes.push_back(shape);
  return RowForm::kNested + static_cast<int32_t>(chunk.shapes.size()) - 1;
}

absl::Status Encoder::ReadItem(const Cell& cell, std::span<const int64_t> shape, RowBlock& block,
                               FeatureChunk& chunk) const {
  if (shape.empty()) return ReadValue(cell, block, chunk);
  if (!cell.is_list() || std::ssize(cell.items()) != shape[0]) {
    return cell.Unexpected(
        absl::StrCat("a list of ", shape[0], "; only the outermost list may vary in length"));
  }
  for (const Cell& item : cell.items()) {
    GM_RETURN_IF_ERROR(ReadItem(item, shape.subspan(1), block, chunk));
  }
  return absl::OkStatus();
}

absl::StatusOr<double> ReadNumber(const Cell& cell, const NumberMarks& marks) {
  const std::optional<double> number = NumberIn(cell, marks);
  if (!number) return NotANumber(cell, "a number, such as 1234.5");
  if (std::abs(*number) <= std::numeric_limits<float>::max()) return *number;
  return cell.Unexpected("a finite number of at most 3.4e38");
}

absl::StatusOr<int64_t> ReadInteger(const Cell& cell, const NumberMarks& marks) {
  const std::optional<double> number = NumberIn(cell, marks);
  if (number && std::abs(*number) < 0x1p53 && *number == static_cast<int64_t>(*number)) {
    return static_cast<int64_t>(*number);
  }
  constexpr std::string_view kExpected =
      "a whole number below 2^53; other values can be a category feature";
  return number ? cell.Unexpected(kExpected) : NotANumber(cell, kExpected);
}

}  // namespace gradmesh::data
