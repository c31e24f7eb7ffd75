// Detects the dialect of a CSV file: its delimiter, its header, and the title lines above that.

#ifndef GRADMESH_WORKER_DATA_FORMATS_CSV_LAYOUT_H_
#define GRADMESH_WORKER_DATA_FORMATS_CSV_LAYOUT_H_

#include <algorithm>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/data/formats/csv_scanner.h"
#include "worker/data/formats/row_source.h"
#include "worker/data/formats/text_stream.h"

namespace gradmesh::data {

using CsvRow = std::vector<std::string>;

inline size_t CountFilled(const CsvRow& row) { return row.size() - std::ranges::count(row, ""); }

// The dialect and the columns of one CSV file.
struct CsvLayout {
  CsvScanner Scan(std::string_view text) const { return {text, delimiter, has_quotes}; }
  // Returns up to `count` rows from the start of `text`, and stops at a broken quote. Blank rows
  // are skipped, unless only one row is asked for.
  std::vector<CsvRow> FirstRows(std::string_view text, size_t count = 50) const;

  std::string delimiter;
  bool has_quotes = true;
  bool has_header = true;
  bool has_quoted_header = false;
  std::vector<std::string> names;
  // If true, each row starts with a field that the header has no name for.
  bool has_row_names = false;
  // The number of fields in each row. The header has another number if there are row names, or if
  // only the rows, or only the header, end in a delimiter.
  size_t fields = 0;
  // The line of the header, or of the first row if there is no header.
  int64_t line = 1;
};

// Detects from the start of the file whatever the options leave open, and advances `text` to the
// first row. The header is recognised by the names of the wanted columns.
absl::StatusOr<CsvLayout> FindCsvLayout(TextStream& text, const ReadOptions& options);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_CSV_LAYOUT_H_
