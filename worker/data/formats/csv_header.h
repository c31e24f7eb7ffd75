// Recognises the CSV files whose header is not simply one name for each field.

#ifndef GRADMESH_WORKER_DATA_FORMATS_CSV_HEADER_H_
#define GRADMESH_WORKER_DATA_FORMATS_CSV_HEADER_H_

#include <string_view>

#include "worker/data/formats/csv_layout.h"

namespace gradmesh::data {

// Returns whether each row starts with a name that the header has no field for, as R's write.table
// writes it. `rest` is the text below the header.
bool HasRowNames(const CsvLayout& layout, std::string_view rest);

// Returns whether the first row has a quoted whole number and then an unquoted number. R quotes its
// row numbers, and no other numbers.
bool StartsLikeRowNumbers(const CsvLayout& layout, std::string_view rest);

// Returns whether `text` starts with several rows of names, as pandas writes them for MultiIndex
// columns.
bool HasHeaderOfSeveralRows(const CsvLayout& layout, std::string_view text);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_CSV_HEADER_H_
