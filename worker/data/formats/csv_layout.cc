#include "worker/data/formats/csv_layout.h"

#include <algorithm>
#include <optional>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/base/status.h"
#include "re2/re2.h"
#include "worker/data/formats/column_names.h"
#include "worker/data/formats/csv_header.h"

namespace gradmesh::data {
namespace {

constexpr int kLinesSearched = 100;
constexpr size_t kMostDelimiters = 16;
constexpr size_t kLongestDelimiter = 8;

int64_t CountWith(const std::vector<CsvRow>& rows, size_t fields) {
  return std::ranges::count(rows, fields, &CsvRow::size);
}

// Returns the delimiters to try: the usual ones first, and then each run of punctuation in the
// line.
std::vector<std::string> DelimitersFor(std::string_view line, const v1::DataSpec& spec) {
  if (spec.has_delimiter()) return {spec.delimiter()};
  if (spec.format() == "tsv") return {"\t"};
  std::vector<std::string> found = {",", "\t", ";", "|"};
  const auto is_sign = [](char letter) {
    return absl::ascii_isascii(letter) && !absl::ascii_isalnum(letter) &&
           std::string_view(" \"'_.+-/()[]%?\n").find(letter) == std::string_view::npos;
  };
  for (auto at = line.begin(); at != line.end() && found.size() < kMostDelimiters;) {
    const auto start = std::find_if(at, line.end(), is_sign);
    at = std::find_if_not(start, line.end(), is_sign);
    const std::string_view run(start, at);
    const bool is_new = std::ranges::count(found, run) == 0;
    if (!run.empty() && run.size() <= kLongestDelimiter && is_new) found.emplace_back(run);
  }
  return found;
}

struct Line {
  size_t offset;
  int64_t number;
  std::string_view text;
};

class LayoutFinder {
 public:
  LayoutFinder(TextStream& text, std::string_view head, const ReadOptions& options)
      : text_(text), head_(head), options_(options) {
    blank_.has_quotes = !options.spec.has_quoted() || options.spec.quoted();
    ForEachLine(head, text.line(), [&](std::string_view line, int64_t number) {
      const size_t offset = head.rfind('\n', line.data() - head.data()) + 1;
      if (lines_.size() < kLinesSearched) lines_.push_back({offset, number, line});
    });
  }

  absl::StatusOr<CsvLayout> Find() {
    if (lines_.empty()) return BadInput(text_.path(), ": the file is empty");
    return options_.spec.columns().empty() ? FindHeader() : FindWithoutHeader();
  }

 private:
  struct Header {
    CsvLayout layout;
    const Line* line;
    int found;
    size_t end;
  };

  Header ReadHeader(const Line& line, const std::string& delimiter) const {
    CsvLayout layout = blank_;
    layout.delimiter = delimiter;
    layout.line = line.number;
    const std::vector<CsvRow> rows = layout.FirstRows(head_.substr(line.offset), 1);
    if (rows.empty()) return {layout, &line, 0, 0};
    layout.names = rows[0];
    layout.has_quoted_header = layout.has_quotes && Trimmed(line.text).starts_with('"');
    CsvScanner scanner = layout.Scan(head_.substr(line.offset));
    scanner.ScanRow([](const CsvField&) {});
    return {layout, &line, CountFound(options_.wanted, rows[0]), line.offset + scanner.offset()};
  }

  // Ranks a candidate header. The most wanted columns win, then a header that the rows below agree
  // with, and then the earliest and plainest.
  auto HeaderScore(const Header& header) const {
    const CsvRow& names = header.layout.names;
    const bool is_whole = header.found == std::ssize(options_.wanted);
    const std::vector<CsvRow> rows =
        is_whole ? header.layout.FirstRows(head_.substr(header.end)) : std::vector<CsvRow>();
    const int64_t alike = CountWith(rows, names.size());
    const bool heads_table = CountFilled(names) > 1 && 2 * alike > std::ssize(rows);
    return std::tuple(header.found, heads_table, -header.line->number, names.size() > 1, alike,
                      CountFilled(names), -std::ssize(names));
  }

  absl::StatusOr<CsvLayout> FindHeader() {
    std::optional<Header> best;
    const auto is_found = [&] { return best && best->found == std::ssize(options_.wanted); };
    // Spaces come last, since a title may well name the columns.
    for (const bool by_spaces : {false, true}) {
      for (const Line& line : lines_) {
        // One name alone may be a title.
        if (is_found() && (by_spaces || CountFilled(best->layout.names) > 1)) break;
        if (by_spaces && options_.spec.has_delimiter()) break;
        for (const std::string& delimiter :
             by_spaces ? CsvRow{" "} : DelimitersFor(line.text, options_.spec)) {
          Header header = ReadHeader(line, delimiter);
          if (by_spaces && !FitsSpaces(header)) continue;
          if (!best || HeaderScore(header) > HeaderScore(*best)) best = std::move(header);
        }
      }
    }
    if (is_found() && HidesColumns(*best)) {
      if (Header spaced = ReadHeader(*best->line, " "); FitsSpaces(spaced)) {
        best = std::move(spaced);
      }
    }
    CsvLayout& layout = best->layout;
    GM_RETURN_IF_ERROR(CheckOneRow(*best));
    if (!is_found()) return NoHeader(layout);
    if (layout.names.empty()) {
      return BadInput(text_.Place(layout.line), ": a quote in the header is not closed where its ",
                      "field ends; mend it, or set data.quoted to false");
    }
    const std::string_view rest = head_.substr(best->end);
    if (layout.names.size() == 1 && !options_.spec.has_delimiter()) {
      layout.delimiter = DelimiterOfRowNames(layout, rest);
    }
    GM_RETURN_IF_ERROR(CheckTitle(*best));
    CountFields(rest, layout);
    if (!layout.has_row_names && layout.fields > layout.names.size() &&
        StartsLikeRowNumbers(layout, rest)) {
      return BadInput(text_.Place(layout.line), ": the rows have one field more than the header, ",
                      "which could be R's row name at their start or a delimiter at their end; ",
                      "add a name for that field to the header");
    }
    text_.Take(best->end);
    return layout;
  }

  // A header with a tab may well have spaces in its names, so the rows must then bear it out.
  bool FitsSpaces(Header header) const {
    if (header.found < std::ssize(options_.wanted) || header.layout.names.empty()) return false;
    if (!absl::StrContains(header.line->text, '\t')) return true;
    const std::string_view rest = head_.substr(header.end);
    CountFields(rest, header.layout);
    const std::vector<CsvRow> rows = header.layout.FirstRows(rest);
    return 4 * CountWith(rows, header.layout.fields) >= 3 * std::ssize(rows);
  }

  // Returns whether a tab sets off the one wanted column, while the rest of each row is numbers
  // between spaces.
  bool HidesColumns(const Header& header) const {
    static const LazyRE2 numbers = {R"([-+.\d]+( +[-+.\d]+)+)"};
    if (!options_.wants_all || header.layout.delimiter != "\t" || options_.spec.has_delimiter()) {
      return false;
    }
    const auto has_numbers = [](const CsvRow& row) {
      return std::ranges::any_of(
          row, [](const std::string& cell) { return RE2::FullMatch(cell, *numbers); });
    };
    const std::vector<CsvRow> rows = header.layout.FirstRows(head_.substr(header.end));
    return 2 * std::ranges::count_if(rows, has_numbers) > std::ssize(rows);
  }

  // A header of one name shows no delimiter, so this finds one after the rows' names. It returns an
  // empty string if the rows have only one field too.
  static std::string DelimiterOfRowNames(CsvLayout layout, std::string_view rest) {
    for (const char* delimiter : {"\t", " ", ",", ";"}) {
      layout.delimiter = delimiter;
      if (HasRowNames(layout, rest)) return delimiter;
    }
    return "";
  }

  // Refuses a header of several rows. A job that finds all its columns in the first of them may go
  // on, and reads the others as bad rows.
  absl::Status CheckOneRow(const Header& header) const {
    FileFacts unused;
    const bool is_usable = !options_.wants_all && CheckTitle(header).ok() &&
                           FindColumns(options_, header.layout.names, unused).ok();
    if (is_usable || !HasHeaderOfSeveralRows(header.layout, head_)) return absl::OkStatus();
    return BadInput(text_.Place(header.line->number), ": the header has several rows, but a ",
                    "column needs one name; join them into one row, in pandas with ",
                    "frame.columns = [\"_\".join(map(str, names)) for names in frame.columns]");
  }

  absl::Status NoHeader(const CsvLayout& nearest) const {
    FileFacts unused;
    const bool is_data = std::ranges::any_of(
        nearest.names, [](const std::string& name) { return ParseNumber(name).has_value(); });
    return BadInput(text_.Place(nearest.line), ": ",
                    FindColumns(options_, nearest.names, unused).status().message(),
                    is_data ? ". If the file has no header, name its columns in data.columns" : "",
                    nearest.names.size() == 1
                        ? ". If that one name is really several columns, set data.delimiter"
                        : "");
  }

  absl::Status CheckTitle(const Header& header) const {
    const size_t fields = header.layout.names.size();
    for (const Line* line = lines_.data(); line != header.line; ++line) {
      const CsvRow row = ReadHeader(*line, header.layout.delimiter).layout.names;
      if (row.size() != fields || 2 * CountFilled(row) <= fields) continue;
      return BadInput(text_.Place(line->number), ": this looks like a row, but the header is only ",
                      "on line ", header.line->number, "; move that to the top, or set ",
                      "data.skip_lines to ", header.line->number - 1);
    }
    return absl::OkStatus();
  }

  static void CountFields(std::string_view rest, CsvLayout& layout) {
    const std::vector<CsvRow> rows = layout.FirstRows(rest);
    const size_t named = layout.names.size();
    const auto ends_empty = [&](const CsvRow& row) {
      return row.size() == named + 1 && row.back().empty();
    };
    const auto are_most = [&](int64_t count) { return 2 * count > std::ssize(rows); };
    layout.has_row_names =
        layout.has_header && !layout.delimiter.empty() && HasRowNames(layout, rest);
    layout.fields = named + (layout.has_row_names ? 1 : 0);
    if (layout.has_row_names) return;
    if (are_most(std::ranges::count_if(rows, ends_empty))) ++layout.fields;
    if (layout.names.back().empty() && are_most(CountWith(rows, named - 1))) --layout.fields;
  }

  absl::StatusOr<CsvLayout> FindWithoutHeader() const {
    const Line& first = lines_[0];
    CsvLayout layout = blank_;
    layout.has_header = false;
    layout.line = first.number;
    layout.names = {options_.spec.columns().begin(), options_.spec.columns().end()};
    GM_ASSIGN_OR_RETURN(layout.delimiter, FindDelimiter(layout));
    if (ReadHeader(first, layout.delimiter).found == std::ssize(options_.wanted)) {
      return BadInput(text_.Place(first.number), ": this line is a header, but data.columns is ",
                      "for files that have none; leave it out");
    }
    CountFields(head_, layout);
    return layout;
  }

  absl::StatusOr<std::string> FindDelimiter(CsvLayout layout) const {
    const size_t fields = layout.names.size();
    if (fields == 1 && !options_.spec.has_delimiter()) return "";
    CsvRow candidates = DelimitersFor(lines_[0].text, options_.spec);
    if (candidates.size() > 1) candidates.emplace_back(" ");
    std::vector<std::pair<int64_t, std::string>> ranked;
    for (const std::string& delimiter : candidates) {
      layout.delimiter = delimiter;
      CountFields(head_, layout);
      ranked.emplace_back(CountWith(layout.FirstRows(head_), layout.fields), delimiter);
    }
    std::ranges::stable_sort(ranked, std::greater(), [](const auto& each) { return each.first; });
    const std::string place = text_.Place(lines_[0].number);
    if (ranked[0].first == 0) {
      return BadInput(place, ": the rows do not have the ", Counted(fields, "field"),
                      " of data.columns; check that, and data.delimiter");
    }
    // Spaces and the colons of times often stand beside another delimiter.
    if (ranked.size() > 1 && ranked[1].first == ranked[0].first && ranked[1].second != " " &&
        ranked[1].second != ":") {
      return BadInput(place, ": the fields could be separated by ", Quoted(ranked[0].second),
                      " or by ", Quoted(ranked[1].second), "; set data.delimiter");
    }
    return ranked[0].second;
  }

  TextStream& text_;
  const std::string_view head_;
  const ReadOptions& options_;
  CsvLayout blank_;
  std::vector<Line> lines_;
};

}  // namespace

std::vector<CsvRow> CsvLayout::FirstRows(std::string_view text, size_t count) const {
  std::vector<CsvRow> rows;
  for (CsvScanner scanner = Scan(text); !scanner.is_done() && rows.size() < count;) {
    CsvRow row;
    const CsvScanner::Ending ending = scanner.ScanRow([&](const CsvField& field) {
      if (row.size() <= kMostColumns) row.emplace_back(Trimmed(field.Unescaped()));
    });
    if (ending != CsvScanner::Ending::kWhole) break;
    if (CountFilled(row) > 0 || count == 1) rows.push_back(std::move(row));
  }
  return rows;
}

absl::StatusOr<CsvLayout> FindCsvLayout(TextStream& text, const ReadOptions& options) {
  GM_ASSIGN_OR_RETURN(std::string_view head, text.Peek(RowSource::kBlockBytes));
  while (!head.empty() && Trimmed(head).empty()) {
    text.Take(head.size());
    GM_ASSIGN_OR_RETURN(head, text.Peek(RowSource::kBlockBytes));
  }
  return LayoutFinder(text, head, options).Find();
}

}  // namespace gradmesh::data
