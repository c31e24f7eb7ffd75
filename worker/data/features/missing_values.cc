#include "worker/data/features/missing_values.h"

#include <algorithm>

#include "absl/strings/ascii.h"

namespace gradmesh::data {
namespace {

// Neither "true" nor the code "007" is a way to write a number here.
std::optional<double> PlainNumber(std::string_view text, const NumberMarks& marks) {
  const bool is_word =
      text.empty() || (absl::ascii_isalpha(text[0]) && absl::ascii_tolower(text[0]) != 'i');
  const bool is_code = text.size() > 1 && text[0] == '0' && absl::ascii_isdigit(text[1]);
  return is_word || is_code ? std::nullopt : ParseNumber(text, marks);
}

}  // namespace

MissingValues::MissingValues(const v1::DataSpec& spec)
    : texts_(spec.missing_values().begin(), spec.missing_values().end()) {
  for (const std::string& text : texts_) {
    if (const std::optional<double> number = PlainNumber(text, {})) numbers_.push_back(*number);
  }
}

void MissingValues::Clear(RowBlock& block) const {
  for (int64_t row = 0; !texts_.empty() && row < block.rows(); ++row) {
    const std::span<Cell> cells = block.cells(row);
    for (size_t i = 0; i < cells.size(); ++i) {
      if (!block.file().token_columns.contains(i)) cells[i] = Cleared(cells[i], block);
    }
  }
}

Cell MissingValues::Cleared(const Cell& cell, RowBlock& block) const {
  if (texts_.empty()) return cell;
  if (!cell.is_list()) return IsNamed(cell, block.file().marks) ? Cell() : cell;
  std::vector<Cell> items;
  items.reserve(cell.items().size());
  for (const Cell& item : cell.items()) items.push_back(Cleared(item, block));
  return Cell::List(block.Keep<Cell>(items));
}

bool MissingValues::IsNamed(const Cell& cell, const NumberMarks& marks) const {
  if (cell.kind() == Cell::Kind::kFlag) {
    return std::ranges::count(texts_, cell.integer() != 0 ? "true" : "false") > 0;
  }
  if (cell.is_text() && std::ranges::count(texts_, cell.text()) > 0) return true;
  if (numbers_.empty()) return false;
  const std::optional<double> number =
      cell.is_text() ? PlainNumber(cell.text(), marks) : NumberIn(cell, marks);
  // A file of float32 has only the nearest to -999.9.
  const bool may_be_rounded = cell.kind() == Cell::Kind::kReal;
  return std::ranges::any_of(numbers_, [&](double named) {
    return number == named || (may_be_rounded && number == static_cast<float>(named));
  });
}

}  // namespace gradmesh::data
