#ifndef GRADMESH_WORKER_DATA_FORMATS_COLUMN_NAMES_H_
#define GRADMESH_WORKER_DATA_FORMATS_COLUMN_NAMES_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/data/formats/row_source.h"

// Finds a job's columns among those of a file. A name that is there as it is counts first, and else
// one that differs in letter case, spaces, "_", "-" or a leading "#".
namespace gradmesh::data {

// Equal for names that differ only so.
std::string LooseName(std::string_view name);

// How many of the wanted names are there.
int CountFound(const std::vector<std::string>& wanted, const std::vector<std::string>& present);

// For each column to read, its position among the present ones; and its name, in `file`.
absl::StatusOr<std::vector<int>> FindColumns(const ReadOptions& options,
                                             const std::vector<std::string>& present,
                                             FileFacts& file);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_FORMATS_COLUMN_NAMES_H_
