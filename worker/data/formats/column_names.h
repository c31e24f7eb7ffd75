// Finds a job's columns among those of a file. An exact match wins. Failing that, a name may differ
// in letter case, spaces, "_", "-" or a leading "#".

#ifndef GRADMESH_WORKER_DATA_FORMATS_COLUMN_NAMES_H_
#define GRADMESH_WORKER_DATA_FORMATS_COLUMN_NAMES_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::data {

// Returns a key that is equal for names that differ only in those ways.
std::string LooseName(std::string_view name);

// Returns how many of the wanted names have a match.
int CountFound(const std::vector<std::string>& wanted, const std::vector<std::string>& present);

// Returns the position in `present` of each column to read, and stores the columns' names in
// `file`. A name that is missing or ambiguous gives INVALID_ARGUMENT.
absl::StatusOr<std::vector<int>> FindColumns(const ReadOptions& options,
                                             const std::vector<std::string>& present,
                                             FileFacts& file);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_COLUMN_NAMES_H_
