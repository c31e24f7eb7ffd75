// The reader of CSV and TSV. Arrow's is not used because it does not count lines, take a delimiter
// of several characters, or go on after a bad cell.

#include <algorithm>

#include "absl/strings/str_split.h"
#include "worker/data/formats/column_names.h"
#include "worker/data/formats/csv_layout.h"
#include "worker/data/formats/formats.h"

namespace gradmesh::data {
namespace {

constexpr std::string_view kAboutQuotes =
    "; if it is part of the text, quote the field and write the quote twice, or set data.quoted to "
    "false";

class CsvSource final : public TextSource {
 public:
  using TextSource::TextSource;

  absl::Status Start(const ReadOptions& options) {
    GM_ASSIGN_OR_RETURN(layout_, FindCsvLayout(text_, options));
    const bool is_plain_lines = layout_.delimiter.empty() && ExtensionOf(facts_.path) != ".csv";
    doubts_quotes_ = (layout_.delimiter == "\t" || is_plain_lines) && !options.spec.has_quoted();
    const absl::StatusOr<std::vector<int>> positions = FindColumns(options, layout_.names, facts_);
    GM_RETURN_IF_ERROR(Annotate(
        layout_.has_header ? facts_.Place(layout_.line) : facts_.path + ": in data.columns",
        positions.status()));
    column_of_field_.assign(layout_.names.size(), -1);
    for (int column = 0; column < std::ssize(*positions); ++column) {
      column_of_field_[(*positions)[column]] = column;
    }
    if (layout_.has_row_names) column_of_field_.insert(column_of_field_.begin(), -1);
    keeps_empty_rows_ = options.keeps_empty_rows;
    blank_lines_are_rows_ = keeps_empty_rows_ && layout_.fields == 1;
    return FindDecimalMark(options);
  }

  absl::StatusOr<Parser> Next() override {
    GM_ASSIGN_OR_RETURN(const std::string_view rows, PeekRows());
    if (rows.empty()) return nullptr;
    return [this, chunk = text_.Take(rows.size())](RowBlock& block) {
      return Parse(chunk.text, chunk.first_line, block);
    };
  }

 private:
  // Returns the next whole rows. It fails only if the first of them is broken, so that errors come
  // in the order of the file.
  absl::StatusOr<std::string_view> PeekRows() {
    for (int64_t bytes = kBlockBytes;; bytes *= 2) {
      GM_ASSIGN_OR_RETURN(const std::string_view lines, PeekLines(bytes));
      if (!layout_.has_quotes || lines.find('"') == std::string_view::npos) return lines;
      CsvScanner scanner = layout_.Scan(lines);
      auto ending = CsvScanner::Ending::kWhole;
      while (!scanner.is_done() && ending == CsvScanner::Ending::kWhole) {
        ending = scanner.ScanRow([](const CsvField&) {});
      }
      if (scanner.offset() > 0) return lines.substr(0, scanner.offset());
      const std::string place = facts_.Place(text_.line());
      if (ending == CsvScanner::Ending::kRunsOn) {
        return BadInput(place, ": a quote opens here and closes in the middle of a field by line ",
                        text_.line() + scanner.lines(), kAboutQuotes);
      }
      if (text_.is_exhausted() || bytes > kLongestRow) {
        return BadInput(place, ": a quote opens here and is not closed",
                        text_.is_exhausted() ? "" : " within " + FormatBytes(kLongestRow),
                        kAboutQuotes);
      }
    }
  }

  absl::Status Parse(std::string_view text, int64_t first_line, RowBlock& block) const {
    for (CsvScanner scanner = layout_.Scan(text); !scanner.is_done();) {
      const size_t start = scanner.offset();
      const int64_t line = first_line + scanner.lines();
      const std::span<Cell> cells = block.AddRow(line);
      size_t fields = 0;
      size_t filled = 0;  // This counts the fields up to the last that is not empty.
      // Concatenated files repeat their header, which is dropped. With only one column, the same
      // word may well be a value.
      bool is_header = layout_.has_header && layout_.names.size() > 1;
      scanner.ScanRow([&](const CsvField& field) {
        const int column = fields < column_of_field_.size() ? column_of_field_[fields] : -1;
        const bool has_escapes = field.is_quoted && (column >= 0 || is_header) &&
                                 field.text.find('"') != std::string_view::npos;
        const Cell cell = Cell::Text(has_escapes ? block.Keep(field.Unescaped()) : field.text);
        if (column >= 0) cells[column] = cell;
        if (is_header) {
          const bool is_named = fields < layout_.names.size();
          is_header = is_named ? cell.text() == layout_.names[fields] : !cell.is_text();
        }
        ++fields;
        // A file of one column can write a row with no value only as "".
        if (cell.is_text() || (field.is_quoted && layout_.fields == 1 && !keeps_empty_rows_)) {
          filled = fields;
        }
      });
      if (filled == 0 && keeps_empty_rows_ && IsEmptyRow(fields)) {
        block.MarkEmpty(block.rows() - 1);
      } else if (filled == 0 ||
                 (is_header && fields >= std::min(layout_.fields, layout_.names.size()))) {
        block.RemoveLastRow();
      } else if (fields != layout_.fields || filled > column_of_field_.size()) {
        block.Reject(block.rows() - 1, WrongFieldCount(fields));
      } else if (doubts_quotes_ && first_line + scanner.lines() > line + 1 &&
                 AreRows(text.substr(start, scanner.offset() - start - 1))) {
        return BadInput(facts_.Place(line), ": a quote opens here and closes on a later line, but ",
                        "these lines could also be rows of their own; set data.quoted");
      }
    }
    return absl::OkStatus();
  }

  // Returns whether a line of this many empty fields is a row, and not just a blank line.
  bool IsEmptyRow(size_t fields) const {
    return fields == layout_.fields || (fields > 1 && layout_.delimiter != "\t");
  }

  bool AreRows(std::string_view lines) const {
    return std::ranges::all_of(std::vector<std::string_view>(absl::StrSplit(lines, '\n')),
                               [&](std::string_view line) {
                                 return std::ranges::count(line, '\t') + 1 == layout_.fields;
                               });
  }

  absl::Status WrongFieldCount(size_t fields) const {
    return BadInput("found ", Counted(fields, "field"), ", but ",
                    layout_.has_header ? "the header" : "data.columns", " has ",
                    layout_.names.size(), layout_.has_row_names ? " beside the row's name" : "",
                    "; fields are separated by ", Quoted(layout_.delimiter),
                    ", and quoted if they contain it");
  }

  absl::Status FindDecimalMark(const ReadOptions& options) {
    DecimalMarkFinder finder(options, facts_);
    std::vector<std::string_view> row;
    // Errors are ignored here, and reported when the rows are read.
    for (CsvScanner scanner = layout_.Scan(PeekRows().value_or("")); !scanner.is_done();) {
      const int64_t line = text_.line() + scanner.lines();
      row.clear();
      scanner.ScanRow([&](const CsvField& field) {
        if (row.size() <= layout_.fields) row.push_back(Cell::Text(field.text).text());
      });
      if (row.size() != layout_.fields) continue;
      for (size_t i = 0; i < std::min(row.size(), column_of_field_.size()); ++i) {
        const int column = column_of_field_[i];
        finder.Add(column >= 0 ? column : facts_.columns.size() + i, row[i], line);
      }
    }
    return finder.Decide(layout_.delimiter, text_.is_exhausted());
  }

  CsvLayout layout_;
  // Files with tabs, or with one text on each line, often use no quoting, so a quote in them may be
  // part of the text.
  bool doubts_quotes_ = false;
  std::vector<int> column_of_field_;
  bool keeps_empty_rows_ = false;
};

}  // namespace

OpenedSource OpenCsv(TextStream text, const ReadOptions& options) {
  auto source = std::make_unique<CsvSource>(std::move(text), options);
  GM_RETURN_IF_ERROR(source->Start(options));
  return source;
}

}  // namespace gradmesh::data
