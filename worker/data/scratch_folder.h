#ifndef GRADMESH_WORKER_DATA_SCRATCH_FOLDER_H_
#define GRADMESH_WORKER_DATA_SCRATCH_FOLDER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"

namespace gradmesh::data {

// A private folder on this host's disk, which is removed with this object. Its owner holds a lock
// beside it, so the folder of a killed process is recognized, and removed when the next one is
// made.
class ScratchFolder {
 public:
  // With an empty `parent`, the folder is made among the host's temporary files.
  static absl::StatusOr<std::unique_ptr<ScratchFolder>> Make(std::string parent);

  ScratchFolder(std::string path, std::unique_ptr<FileLock> lock)
      : path_(std::move(path)), lock_(std::move(lock)) {}
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { LocalFileSystem().RemoveAll(path_).IgnoreError(); }

  const std::string& path() const { return path_; }

 private:
  const std::string path_;
  const std::unique_ptr<FileLock> lock_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_SCRATCH_FOLDER_H_
