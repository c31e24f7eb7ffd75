#include "client/cli/local/empty_folder.h"

#include <vector>

#include "client/cli/local/buckets.h"
#include "common/base/status.h"
#include "common/storage/file_system.h"

namespace gradmesh::cli {

absl::Status CheckIsNewOrEmpty(const std::string& directory) {
  FileSystem& files = AnyFileSystem();
  GM_ASSIGN_OR_RETURN(const bool exists, AsBadInput(files.Exists(directory)));
  if (!exists) return CheckBucket(directory);
  const absl::StatusOr<std::vector<std::string>> names = files.List(directory);
  if (IsOutage(names.status())) return names.status();
  if (names.ok() && names->empty()) return absl::OkStatus();
  return BadInput(directory, " exists and is not an empty folder; choose another");
}

absl::Status CheckIsNewFile(const std::string& path) {
  GM_ASSIGN_OR_RETURN(const bool exists, AsBadInput(AnyFileSystem().Exists(path)));
  return exists ? BadInput(path, " is already there; choose another --out") : CheckBucket(path);
}

}  // namespace gradmesh::cli
