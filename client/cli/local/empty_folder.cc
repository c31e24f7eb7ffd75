#include "client/cli/local/empty_folder.h"

#include <vector>

#include "common/base/status.h"
#include "common/storage/file_system.h"

namespace gradmesh::cli {

absl::Status CheckIsNewOrEmpty(const std::string& directory) {
  FileSystem& files = LocalFileSystem();
  GM_ASSIGN_OR_RETURN(const bool exists, AsBadInput(files.Exists(directory)));
  if (!exists) return absl::OkStatus();
  const absl::StatusOr<std::vector<std::string>> names = files.List(directory);
  if (names.ok() && names->empty()) return absl::OkStatus();
  return BadInput(directory, " exists and is not an empty folder; choose another");
}

}  // namespace gradmesh::cli
