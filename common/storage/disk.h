#ifndef GRADMESH_COMMON_STORAGE_DISK_H_
#define GRADMESH_COMMON_STORAGE_DISK_H_

#include <memory>
#include <string>
#include <vector>

#include "common/storage/file_system.h"

namespace gradmesh {

// Returns whether a file's name is that of a Writer's draft.
bool IsDraftName(std::string_view name);

// A file system with folders, renames and writes in place. It builds a Writer from those: the bytes
// go to a draft with a random name beside the file, which is synced and then renamed.
class Disk : public FileSystem {
 public:
  absl::StatusOr<std::unique_ptr<Writer>> Create(const std::string& path,
                                                 int64_t expected_bytes) final;
  absl::Status RemoveDrafts(const std::vector<std::string>& paths) final;

 private:
  // Makes a folder and its parents, such that they survive a crash.
  absl::Status MakeDurably(const std::string& directory);
  absl::Status RemoveDraftsIn(const std::string& directory);
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_DISK_H_
