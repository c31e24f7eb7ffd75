#ifndef GRADMESH_WORKER_DATA_PREPARED_FOLDER_H_
#define GRADMESH_WORKER_DATA_PREPARED_FOLDER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/prepared_data.pb.h"

namespace gradmesh::data {

class CheckedFile;
class LocalChunks;

// Opens the files of one entry of the cache for reading. The files may outlive this object, but not
// the FileSystem. The class is not thread-safe.
class PreparedFolder {
 public:
  struct Options {
    // An entry in an object store is read through a cache in this folder of the host, which takes
    // at most so many bytes.
    std::string local_cache;
    int64_t local_cache_limit = 0;
    // Files are copied into memory as they are read, for as long as they fit into so many bytes.
    int64_t memory_bytes = 32 << 20;
  };

  static absl::StatusOr<PreparedFolder> Open(FileSystem& files, const std::string& directory,
                                             const Options& options);
  // Reads a folder on a disk whose manifest is not written yet.
  PreparedFolder(FileSystem& files, std::string directory, v1::PreparedManifest manifest);

  const std::string& directory() const { return directory_; }

  absl::StatusOr<std::shared_ptr<const CheckedFile>> OpenFile(const std::string& name);

 private:
  FileSystem* files_;
  std::string directory_;
  std::shared_ptr<const v1::PreparedManifest> manifest_;
  std::shared_ptr<LocalChunks> chunks_;
  int64_t memory_left_ = 0;
  std::map<std::string, std::shared_ptr<const CheckedFile>> opened_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_PREPARED_FOLDER_H_
