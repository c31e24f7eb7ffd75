#ifndef GRADMESH_COMMON_STORAGE_FILE_SYSTEM_H_
#define GRADMESH_COMMON_STORAGE_FILE_SYSTEM_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace gradmesh {

// An open file. Errors name its path.
class File {
 public:
  virtual ~File() = default;

  virtual absl::StatusOr<int64_t> Size() const = 0;
  // Returns the number of bytes read, which is short only at the end of the file.
  virtual absl::StatusOr<int64_t> ReadAt(int64_t offset, std::span<char> buffer) const = 0;
  virtual absl::Status WriteAt(int64_t offset, std::string_view bytes) = 0;
  virtual absl::Status Resize(int64_t size) = 0;
  virtual absl::Status Sync() = 0;
  // A read-only view of the whole file, which outlives this object.
  virtual absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const = 0;
  // Where the open file really is, with no link on the way.
  virtual std::string Location() const = 0;
};

// All access to data, models and job folders, so that tests can inject faults. A missing path gives
// NOT_FOUND. Thread-safe.
class FileSystem {
 public:
  enum class Mode {
    kRead,
    kWrite,  // Creates the file if need be, and keeps its contents.
  };

  virtual ~FileSystem() = default;

  virtual absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path, Mode mode) = 0;
  virtual bool Exists(const std::string& path) = 0;
  // The names in a directory, sorted.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& directory) = 0;
  // The paths that match a shell pattern, sorted.
  virtual std::vector<std::string> Glob(const std::string& pattern) = 0;
  virtual absl::Status MakeDirectories(const std::string& path) = 0;
  // Replaces a file, but not a directory that has entries.
  virtual absl::Status Rename(const std::string& from, const std::string& to) = 0;
  virtual absl::Status RemoveAll(const std::string& path) = 0;
  virtual absl::Status SyncDirectory(const std::string& path) = 0;
};

FileSystem& LocalFileSystem();

std::string JoinPath(std::string_view directory, std::string_view name);
// What follows the last slash.
inline std::string FileName(std::string_view path) {
  return std::string(path.substr(path.rfind('/') + 1));
}
// What comes before it, or "." if there is none.
inline std::string ParentOf(std::string_view path) {
  const size_t slash = path.rfind('/');
  return std::string(slash == std::string_view::npos ? "." : path.substr(0, slash));
}

// Refuses a file of more than `limit` bytes.
absl::StatusOr<std::string> ReadFile(FileSystem& files, const std::string& path, int64_t limit);

// Reads a file of any size, a megabyte at a time.
absl::Status ForEachPiece(const File& file, absl::FunctionRef<void(std::string_view)> take);

// Whether `path` is `folder` or lies in it. Neither may have "." or "..".
bool IsInside(std::string_view path, std::string_view folder);
// Without ".", ".." and repeated slashes. It follows no link.
std::string NormalPath(std::string_view path);

// Writes and syncs. A reader may see a part, so this is for folders that are published later.
absl::Status WriteFile(FileSystem& files, const std::string& path, std::string_view contents);

// A reader sees the old contents or the new, also after a crash.
absl::Status ReplaceFile(FileSystem& files, const std::string& path, std::string_view contents);

// For files with one writer.
absl::Status AppendToFile(FileSystem& files, const std::string& path, std::string_view contents);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_FILE_SYSTEM_H_
