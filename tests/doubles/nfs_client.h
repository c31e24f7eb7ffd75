#ifndef GRADMESH_TESTS_DOUBLES_NFS_CLIENT_H_
#define GRADMESH_TESTS_DOUBLES_NFS_CLIENT_H_

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/storage/disk.h"

namespace gradmesh::doubles {

// One host's view of an NFS server, with two rules of Linux's client. A write is extended to whole
// pages from the host's cached copy, and a lock on a directory never reaches the server.
class NfsClient final : public Disk {
 public:
  // Clients that have the same `server` share its files. It must outlive them.
  explicit NfsClient(FileSystem& server) : server_(server) {}

  absl::StatusOr<std::unique_ptr<MutableFile>> Edit(const std::string& path) override;
  absl::StatusOr<std::unique_ptr<FileLock>> Lock(const std::string& path,
                                                 const std::string& owner) override;

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    return server_.Open(path);
  }
  absl::StatusOr<bool> Exists(const std::string& path) override { return server_.Exists(path); }
  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) override {
    return server_.List(directory);
  }
  absl::StatusOr<std::vector<std::string>> Glob(const std::string& pattern) override {
    return server_.Glob(pattern);
  }
  absl::Status Move(const std::string& from, const std::string& to) override {
    return server_.Move(from, to);
  }
  absl::Status RemoveAll(const std::string& path) override { return server_.RemoveAll(path); }
  absl::Status MakeDirectories(const std::string& path) override {
    return server_.MakeDirectories(path);
  }
  absl::Status SyncDirectory(const std::string& path) override {
    return server_.SyncDirectory(path);
  }
  absl::Status CheckRoom(const std::string& directory, int64_t bytes) override {
    return server_.CheckRoom(directory, bytes);
  }

 private:
  class DirectoryLock;

  FileSystem& server_;
  absl::Mutex mutex_;
  std::set<std::string> locked_directories_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradmesh::doubles

#endif  // GRADMESH_TESTS_DOUBLES_NFS_CLIENT_H_
