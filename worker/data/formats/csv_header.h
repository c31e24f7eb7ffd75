#ifndef GRADMESH_WORKER_DATA_FORMATS_CSV_HEADER_H_
#define GRADMESH_WORKER_DATA_FORMATS_CSV_HEADER_H_

#include <string_view>

#include "worker/data/formats/csv_layout.h"

// Recognises the tables whose header is not one name for each field.
namespace gradmesh::data {

// Whether each row starts with a name that the header has no field for, as R's write.table writes
// it. `rest` is the text below the header.
bool HasRowNames(const CsvLayout& layout, std::string_view rest);

// Whether the first row has a quoted whole number and then an unquoted number. R quotes the numbers
// of its rows, and no others.
bool StartsLikeRowNumbers(const CsvLayout& layout, std::string_view rest);

// Whether the table at the start of `text` has several rows of names, as pandas writes for columns
// of several levels.
bool HasHeaderOfSeveralRows(const CsvLayout& layout, std::string_view text);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_CSV_HEADER_H_
