#ifndef GRADMESH_WORKER_DATA_FORMATS_CSV_LAYOUT_H_
#define GRADMESH_WORKER_DATA_FORMATS_CSV_LAYOUT_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/data/formats/csv_scanner.h"
#include "worker/data/formats/row_source.h"
#include "worker/data/formats/text_stream.h"

namespace gradmesh::data {

// How a table is laid out.
struct CsvLayout {
  CsvScanner Scan(std::string_view text) const { return {text, delimiter, has_quotes}; }

  std::string delimiter;
  bool has_quotes = true;
  bool has_header = true;
  std::vector<std::string> names;
  // Of each row. It differs from the number of names where only the rows, or only the header, end
  // in a delimiter.
  size_t fields = 0;
  // Of the header, or else of the first row.
  int64_t line = 1;
};

// Finds what the options leave open from the start of the file, and takes all before the first row.
absl::StatusOr<CsvLayout> FindCsvLayout(TextStream& text, const ReadOptions& options);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_CSV_LAYOUT_H_
