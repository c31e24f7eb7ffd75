#include "worker/data/formats/csv_header.h"

#include <algorithm>
#include <set>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "re2/re2.h"

namespace gradmesh::data {
namespace {

bool IsNumberText(const std::string& text) {
  return !IsMissingNumber(Cell::Text(text)) &&
         (ParseNumber(text) || ParseNumber(text, {.decimal = ','}));
}

bool IsNameText(const std::string& text) {
  return !IsMissingNumber(Cell::Text(text)) && !IsNumberText(text) &&
         text.find_first_not_of("-?.") != std::string::npos;
}

// Returns whether two neighbouring fields could be the halves of a number with a decimal comma.
bool MayHaveSplitNumbers(const std::vector<CsvRow>& rows) {
  static const LazyRE2 whole = {R"([-+]?\d+)"};
  static const LazyRE2 with_point = {R"([-+]?\d*\.\d+)"};
  std::vector<bool> is_whole(rows[0].size(), true);
  for (const CsvRow& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      if (RE2::FullMatch(row[i], *with_point)) return false;
      if (!RE2::FullMatch(row[i], *whole)) is_whole[i] = false;
    }
  }
  return std::ranges::adjacent_find(is_whole, std::logical_and()) != is_whole.end();
}

}  // namespace

bool HasRowNames(const CsvLayout& layout, std::string_view rest) {
  std::vector<CsvRow> rows = layout.FirstRows(rest);
  const size_t sampled = rows.size();
  std::erase_if(rows, [&](const CsvRow& row) { return row.size() != layout.names.size() + 1; });
  // Three quarters are enough, since the sample may include bad rows.
  if (rows.empty() || 4 * rows.size() < 3 * sampled) return false;
  std::set<std::string_view> names;
  size_t empty_ends = 0;
  for (const CsvRow& row : rows) {
    if (row[0].empty() || !names.insert(row[0]).second) return false;
    empty_ends += row.back().empty() ? 1 : 0;
  }
  // R quotes both the header and the rows' names, or neither.
  if (layout.has_quoted_header && Trimmed(rest).starts_with('"')) return empty_ends < rows.size();
  // Otherwise the further field may come from a delimiter that is part of a value.
  if (empty_ends > 0 || rows.size() < sampled || layout.names.size() == 1) return false;
  if (layout.delimiter != "," && layout.delimiter != " ") return true;
  const bool are_numbered = std::ranges::all_of(
      names, [](std::string_view name) { return absl::ascii_isdigit(name.back()); });
  return are_numbered &&
         (layout.delimiter == " " || !(absl::StrContains(rest, ", ") || MayHaveSplitNumbers(rows)));
}

bool StartsLikeRowNumbers(const CsvLayout& layout, std::string_view rest) {
  static const LazyRE2 numbered = {R"(^\s*"\d+"(?:[^"\n]|"[^"]*")*?\d)"};
  return layout.has_quoted_header && RE2::PartialMatch(rest, *numbered);
}

bool HasHeaderOfSeveralRows(const CsvLayout& layout, std::string_view text) {
  std::vector<CsvRow> rows = layout.FirstRows(text);
  const size_t fields = layout.names.size();
  std::erase_if(rows, [&](const CsvRow& row) { return row.size() != fields; });
  const auto is_title = [&](const CsvRow& row) { return !row[0].empty() && CountFilled(row) == 1; };
  rows.erase(rows.begin(), std::ranges::find_if_not(rows, is_title));
  if (rows.size() < 3) return false;
  const CsvRow& upper = rows[0];
  const CsvRow& lower = rows[1];
  const std::span<const CsvRow> below = std::span(rows).subspan(2);

  // pandas repeats an upper name over its columns, and has no name above the index.
  const auto repeat = std::ranges::adjacent_find(
      upper, [](const std::string& a, const std::string& b) { return !a.empty() && a == b; });
  const bool repeats = repeat != upper.end();
  const bool has_index = upper[0].empty() && lower[0].empty();
  // The names of the index have a row of their own, which is empty under all the other names.
  const auto names_index = [&](const CsvRow& row) {
    return IsNameText(row[0]) && std::all_of(row.begin() + (repeat - upper.begin()), row.end(),
                                             [](const std::string& cell) { return cell.empty(); });
  };
  if (repeats && (has_index || names_index(below[0]))) return true;

  int named_twice = 0;
  for (size_t i = 0; i < fields; ++i) {
    const auto is_number = [&](const CsvRow& row) { return IsNumberText(row[i]); };
    if (2 * std::ranges::count_if(below, is_number) < std::ssize(below)) continue;
    if (is_number(upper) || is_number(lower)) return false;
    named_twice += IsNameText(lower[i]) ? 1 : 0;
  }
  const bool is_plain_title = 2 * CountFilled(upper) <= fields;
  return !is_plain_title && named_twice >= (repeats || has_index ? 1 : 2);
}

}  // namespace gradmesh::data
