#ifndef GRADMESH_TESTS_DOUBLES_CRASHING_FILE_SYSTEM_H_
#define GRADMESH_TESTS_DOUBLES_CRASHING_FILE_SYSTEM_H_

#include <map>
#include <memory>
#include <string>

#include "common/storage/disk.h"

namespace gradmesh::doubles {

// An in-memory file system for crash tests. One chosen call fails, and a crash loses what was not
// synced: the bytes of a file, and the names in a folder. Paths must be absolute. It is not
// thread-safe.
class CrashingFileSystem final : public Disk {
 public:
  struct Node;

  CrashingFileSystem();

  // Makes the call with this number fail, where the next call is 0. With `for_good`, all later
  // calls fail too.
  void FailCall(int64_t number, bool for_good);
  bool has_failed() const { return has_failed_; }
  // Loses what was not synced, and makes calls work again. A real disk may have written some names
  // by itself, and the bits of `luck` say for which folders it has.
  void Crash(uint64_t luck);

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override;
  absl::StatusOr<std::unique_ptr<MutableFile>> Edit(const std::string& path) override;
  absl::StatusOr<bool> Exists(const std::string& path) override;
  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) override;
  absl::StatusOr<std::vector<std::string>> Glob(const std::string& /*pattern*/) override {
    return std::vector<std::string>();
  }
  absl::StatusOr<std::unique_ptr<FileLock>> Lock(const std::string& path,
                                                 const std::string& /*owner*/) override {
    return absl::UnimplementedError(path + " is on a disk with no locks");
  }
  absl::Status CheckRoom(const std::string& /*directory*/, int64_t /*bytes*/) override {
    return Count();
  }
  absl::Status MakeDirectories(const std::string& path) override;
  absl::Status Move(const std::string& from, const std::string& to) override;
  absl::Status RemoveAll(const std::string& path) override;
  absl::Status SyncDirectory(const std::string& path) override;

  // Counts a call, and returns an error if it is to fail. Every call that can fail begins with
  // this.
  absl::Status Count();

 private:
  bool Has(std::string_view path) const { return Find(path) != nullptr; }
  std::shared_ptr<Node> Find(std::string_view path) const;

  std::shared_ptr<Node> root_;
  int64_t calls_until_fault_ = INT64_MAX;
  bool for_good_ = false;
  bool has_failed_ = false;
};

}  // namespace gradmesh::doubles

#endif  // GRADMESH_TESTS_DOUBLES_CRASHING_FILE_SYSTEM_H_
