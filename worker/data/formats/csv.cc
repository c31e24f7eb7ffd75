// Arrow's reader neither counts lines, nor takes a delimiter of several characters, nor goes on
// after a bad cell, so this one is our own.

#include <algorithm>
#include <atomic>

#include "absl/strings/str_split.h"
#include "re2/re2.h"
#include "worker/data/formats/column_names.h"
#include "worker/data/formats/csv_layout.h"
#include "worker/data/formats/formats.h"

namespace gradmesh::data {
namespace {

constexpr std::string_view kAboutQuotes =
    "; if it is part of the text, quote the field and write the quote twice, or set data.quoted to "
    "false";

bool StatesDecimalMark(const v1::DataSpec& spec) {
  return spec.has_decimal() || spec.thousands() == "." || spec.thousands() == ",";
}

// A few numbers among words, such as a version among titles, say nothing about the others.
bool HoldsMostlyNumbers(RowBlock& block, int column) {
  static const LazyRE2 number = {R"([-+\x{2212}]?[\d.,' ]*\d([eE][-+]?\d+)?)"};
  int64_t balance = 0;
  for (int64_t row = 0; row < block.rows(); ++row) {
    const Cell& cell = block.cells(row)[column];
    if (IsMissingNumber(cell) || cell.text().find_first_not_of("-?.") == std::string_view::npos) {
      continue;
    }
    balance += RE2::FullMatch(cell.text(), *number) ? 1 : -1;
  }
  return balance >= 0;
}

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
    const bool inherits_mark = options.inherited && StatesDecimalMark(*options.inherited);
    if (inherits_mark || !StatesDecimalMark(options.spec)) {
      GM_RETURN_IF_ERROR(FindDecimalMark(options, inherits_mark));
    }
    warns_of_empty_rows_ = options.inherited.has_value();
    return absl::OkStatus();
  }

  std::string Warning() const override {
    std::string warning = TextSource::Warning();
    if (empty_rows_ == 0) return warning;
    return absl::StrCat(warning, warning.empty() ? "" : "; ", Printable(facts_.path), " has ",
                        Counted(empty_rows_, "row"),
                        " with no value, for which there is no result");
  }

  absl::StatusOr<Parser> Next() override {
    GM_ASSIGN_OR_RETURN(const std::string_view rows, PeekRows());
    if (rows.empty()) return nullptr;
    return [this, chunk = text_.Take(rows.size())](RowBlock& block) {
      return Parse(chunk.text, chunk.first_line, block);
    };
  }

 private:
  // Whole ones. It fails only at the first, so that errors come in the order of the file.
  absl::StatusOr<std::string_view> PeekRows() {
    for (int64_t bytes = kBlockBytes;; bytes *= 2) {
      GM_ASSIGN_OR_RETURN(const std::string_view lines, text_.Peek(bytes));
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
      size_t filled = 0;  // Up to the last that is not empty.
      // As in files that were joined. One word alone may well be a value.
      bool is_header = layout_.has_header && layout_.names.size() > 1;
      scanner.ScanRow([&](const CsvField& field) {
        const bool is_named = fields < column_of_field_.size();
        const int column = is_named ? column_of_field_[fields] : -1;
        const bool has_escapes = field.is_quoted && (column >= 0 || is_header) &&
                                 field.text.find('"') != std::string_view::npos;
        const Cell cell = Cell::Text(has_escapes ? block.Keep(field.Unescaped()) : field.text);
        if (column >= 0) cells[column] = cell;
        if (is_header) {
          is_header = is_named ? cell.text() == layout_.names[fields] : !cell.is_text();
        }
        ++fields;
        // A table of one column has no other way to write a row with no value.
        if (cell.is_text() || (field.is_quoted && layout_.fields == 1)) filled = fields;
      });
      if (filled == 0 && fields == layout_.fields && warns_of_empty_rows_) ++empty_rows_;
      if (filled == 0 || (is_header && fields >= std::min(layout_.fields, layout_.names.size()))) {
        block.RemoveLastRow();
      } else if (fields != layout_.fields || filled > layout_.names.size()) {
        block.Reject(block.rows() - 1, WrongFieldCount(fields));
      } else if (doubts_quotes_ && first_line + scanner.lines() > line + 1 &&
                 AreRows(text.substr(start, scanner.offset() - start - 1))) {
        return BadInput(facts_.Place(line), ": a quote opens here and closes on a later line, but ",
                        "these lines could also be rows of their own; set data.quoted");
      }
    }
    return absl::OkStatus();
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
                    layout_.names.size(), "; fields are separated by ", Quoted(layout_.delimiter),
                    ", and quoted if they contain it");
  }

  absl::Status FindDecimalMark(const ReadOptions& options, bool inherits_mark) {
    RowBlock block(facts_);
    // Errors come when the rows are read.
    Parse(PeekRows().value_or(""), text_.line(), block).IgnoreError();
    DecimalEvidence evidence;
    std::string doubt;
    for (int column = 0; column < std::ssize(facts_.columns); ++column) {
      if (!options.wants_all && !options.numeric.contains(facts_.columns[column])) continue;
      if (!HoldsMostlyNumbers(block, column)) continue;
      for (int64_t row = 0; row < block.rows(); ++row) {
        const std::string_view text = block.cells(row)[column].text();
        if (block.faults().contains(row) || !evidence.Add(text)) continue;
        doubt = absl::StrCat(block.Place(row, column), ": ", Quoted(text));
      }
    }
    if (inherits_mark) {
      const char inherited = facts_.marks.decimal;
      const std::optional<char> shown = evidence.ClearMark();
      if (shown ? *shown == inherited : layout_.delimiter != std::string(1, inherited)) {
        return absl::OkStatus();
      }
      facts_.marks = {};
    }
    // Those who write semicolons often group digits by points.
    const std::optional<char> mark =
        evidence.Verdict(/*doubts_points=*/layout_.delimiter == ";" || inherits_mark);
    if (!mark) {
      return BadInput(doubt, " could have decimals, or be a number of thousands; set data.decimal ",
                      "or data.thousands to that mark");
    }
    facts_.marks.decimal = *mark;
    return absl::OkStatus();
  }

  CsvLayout layout_;
  // Many who write tabs, or one text on each line, quote nothing.
  bool doubts_quotes_ = false;
  std::vector<int> column_of_field_;
  // Where a model is applied, people lay its results beside the rows.
  bool warns_of_empty_rows_ = false;
  mutable std::atomic<int64_t> empty_rows_ = 0;
};

}  // namespace

OpenedSource OpenCsv(TextStream text, const ReadOptions& options) {
  auto source = std::make_unique<CsvSource>(std::move(text), options);
  GM_RETURN_IF_ERROR(source->Start(options));
  return source;
}

}  // namespace gradmesh::data
