// The file system interface through which gradmesh reaches data, checkpoints and models. Other
// implementations confine a job to its folders, and inject faults in tests.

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

// An open file, which is closed on destruction. Errors name its path.
class File {
 public:
  virtual ~File() = default;

  virtual absl::StatusOr<int64_t> Size() const = 0;
  // Returns the number of bytes read, which is short only at the end of the file.
  virtual absl::StatusOr<int64_t> ReadAt(int64_t offset, std::span<char> buffer) const = 0;
  virtual absl::Status WriteAt(int64_t offset, std::string_view bytes) = 0;
  virtual absl::Status Resize(int64_t size) = 0;
  virtual absl::Status Sync() = 0;
  // Maps the whole file into memory, read-only. The view stays valid after this object is
  // destroyed.
  virtual absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const = 0;
  // Returns the path at which the open file really is, with all links resolved.
  virtual std::string Location() const = 0;
};

// A missing path gives NOT_FOUND. No error is INVALID_ARGUMENT, since only the caller knows whether
// the user chose the path. Implementations are thread-safe.
class FileSystem {
 public:
  enum class Mode {
    kRead,
    kWrite,  // This creates the file if need be, and does not truncate it.
  };

  virtual ~FileSystem() = default;

  virtual absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path, Mode mode) = 0;
  virtual bool Exists(const std::string& path) = 0;
  // Returns the names in a directory, sorted.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& directory) = 0;
  // Returns the paths that match a shell pattern, sorted.
  virtual std::vector<std::string> Glob(const std::string& pattern) = 0;
  virtual absl::Status MakeDirectories(const std::string& path) = 0;
  // Renames atomically. It replaces a file, but not a directory that has entries.
  virtual absl::Status Rename(const std::string& from, const std::string& to) = 0;
  // Removes a file or a whole directory. A missing path is not an error.
  virtual absl::Status RemoveAll(const std::string& path) = 0;
  // Makes the creations, renames and removals in a directory survive a crash.
  virtual absl::Status SyncDirectory(const std::string& path) = 0;
};

// Returns the host's own file system, which lives as long as the process.
FileSystem& LocalFileSystem();

std::string JoinPath(std::string_view directory, std::string_view name);
// Returns what follows the last slash.
inline std::string FileName(std::string_view path) {
  return std::string(path.substr(path.rfind('/') + 1));
}
// Returns what comes before the last slash, or "." if there is none.
inline std::string ParentOf(std::string_view path) {
  const size_t slash = path.rfind('/');
  return std::string(slash == std::string_view::npos ? "." : path.substr(0, slash));
}

// Reads a whole file. Returns OUT_OF_RANGE if it has more than `limit` bytes.
absl::StatusOr<std::string> ReadFile(FileSystem& files, const std::string& path, int64_t limit);

// Reads a file of any size, a megabyte at a time.
absl::Status ForEachPiece(const File& file, absl::FunctionRef<void(std::string_view)> take);

// Returns whether `path` is `folder` or lies in it. Neither may contain "." or "..".
bool IsInside(std::string_view path, std::string_view folder);
// Removes ".", ".." and repeated slashes from a path, without following links.
std::string NormalPath(std::string_view path);

// Writes and syncs a file. A reader may see a partial file, so use this only in folders that are
// published later.
absl::Status WriteFile(FileSystem& files, const std::string& path, std::string_view contents);

// Replaces a file atomically: a reader sees the old contents or the new, even after a crash.
absl::Status ReplaceFile(FileSystem& files, const std::string& path, std::string_view contents);

// Appends without syncing. The file must have only one writer.
absl::Status AppendToFile(FileSystem& files, const std::string& path, std::string_view contents);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_FILE_SYSTEM_H_
