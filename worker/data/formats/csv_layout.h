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

// How a table is laid out.
struct CsvLayout {
  CsvScanner Scan(std::string_view text) const { return {text, delimiter, has_quotes}; }
  // The first that are not blank, as far as they are whole.
  std::vector<CsvRow> FirstRows(std::string_view text, size_t count = 50) const;

  std::string delimiter;
  bool has_quotes = true;
  bool has_header = true;
  bool has_quoted_header = false;
  std::vector<std::string> names;
  // Each row starts with a field that the header has no name for.
  bool has_row_names = false;
  // The number of fields in each row. The header has another number if there are row names, or if
  // only the rows, or only the header, end in a delimiter.
  size_t fields = 0;
  // Of the header, or else of the first row.
  int64_t line = 1;
};

// Finds what the options leave open from the start of the file, and takes all before the first row.
absl::StatusOr<CsvLayout> FindCsvLayout(TextStream& text, const ReadOptions& options);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_CSV_LAYOUT_H_
