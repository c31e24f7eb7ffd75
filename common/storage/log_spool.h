#ifndef GRADMESH_COMMON_STORAGE_LOG_SPOOL_H_
#define GRADMESH_COMMON_STORAGE_LOG_SPOOL_H_

#include <map>
#include <memory>
#include <string>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/storage/forwarding_file_system.h"

namespace gradmesh {

// Lets logs grow in an object store, which has no append. Editing a URL edits a copy on a local
// disk, which readers of this file system see too. The copy replaces the object when it or its
// folder is synced, and else within seconds. Paths on a disk are passed on unchanged.
//
// Each log must have only one writer. Copies that an earlier process has left are uploaded too, and
// the destructor tries one last upload.
class LogSpool final : public ForwardingFileSystem {
 public:
  // `folder` takes the copies, and is made when there is one. A copy is removed once it has been
  // uploaded and then unused for `idle_life`. `files` must outlive this object.
  LogSpool(FileSystem& files, std::string folder, absl::Duration idle_life);

  // Returns where another process may append to a log, or to the logs in a folder. Such a process
  // does not count as a user of the copy, so `idle_life` must then be infinite.
  std::string LocalPathOf(const std::string& path) const;
  // Removes the copies of the logs in a folder, whether they have been uploaded or not.
  absl::Status DropCopies(const std::string& directory);

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override;
  absl::StatusOr<bool> Exists(const std::string& path) override;
  absl::Status RemoveAll(const std::string& path) override;
  absl::StatusOr<std::unique_ptr<MutableFile>> Edit(const std::string& path) override;
  absl::Status SyncDirectory(const std::string& path) override;

 private:
  class Log;
  class OpenLog;

  absl::Status Forward(std::span<const std::string> /*paths*/, Access /*access*/,
                       Call call) override {
    return call(files_);
  }
  std::shared_ptr<Log> LogOf(const std::string& url);
  // Returns the URLs at or below `url` that have a copy.
  std::vector<std::string> CopiedUrls(const std::string& url) const;
  void KeepUploading(const std::stop_token& stop);

  FileSystem& files_;
  const std::string folder_;
  const absl::Duration idle_life_;
  absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Log>> logs_ ABSL_GUARDED_BY(mutex_);
  std::jthread uploader_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_LOG_SPOOL_H_
