#ifndef GRADMESH_WORKER_DATA_INPUT_FILES_H_
#define GRADMESH_WORKER_DATA_INPUT_FILES_H_

#include <map>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/storage/forwarding_file_system.h"
#include "worker/data/scratch_folder.h"

namespace gradmesh::data {

// The file system through which a job's data is converted. It adds three things to the job's own:
// a scratch folder on this host, copies there of the objects that Digest has read, and a record of
// the storage's errors, which the readers of formats would blame on a file's contents.
//
// Scratch, Digest and CheckRoom must not run at the same time as any other call.
class InputFiles final : public ForwardingFileSystem {
 public:
  // `scratch_parent` is as for ScratchFolder::Make.
  explicit InputFiles(FileSystem& files, std::string scratch_parent = "")
      : files_(files), scratch_parent_(std::move(scratch_parent)) {}

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override;
  // Asks the storage only once in some megabytes, so all calls must be for one folder.
  absl::Status CheckRoom(const std::string& directory, int64_t bytes) override;

  // Returns the scratch folder, which the first call makes.
  absl::StatusOr<std::string> Scratch();

  // Returns a hash of the contents that Open gives. If the disk has room, an object is downloaded
  // only here, and only once.
  absl::StatusOr<std::string> Digest(const std::string& path);

  // Returns the storage's first error in reading a file if there was one, and else `status`.
  absl::Status Explain(const absl::Status& status) const;

 private:
  class WatchedFile;
  struct Download {
    std::string path;
    std::string digest;
  };

  absl::Status Forward(std::span<const std::string> paths, Access access, Call call) override;
  void Record(const absl::Status& status);

  FileSystem& files_;
  const std::string scratch_parent_;
  std::unique_ptr<ScratchFolder> scratch_;
  // The key is the path by which the job names the object.
  std::map<std::string, Download> downloads_;
  int64_t downloaded_bytes_ = 0;
  int64_t known_room_ = 0;
  mutable absl::Mutex mutex_;
  absl::Status first_error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_INPUT_FILES_H_
