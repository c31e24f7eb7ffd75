// The interface through which gradmesh reaches data, checkpoints and models, on a disk, on NFS or
// in an object store.
//
// The interface promises only what all three kinds of storage can keep. A file has one writer,
// which writes it from start to end, and the file appears whole or not at all. Only logs and
// scratch files are changed in place.

#ifndef GRADMESH_COMMON_STORAGE_FILE_SYSTEM_H_
#define GRADMESH_COMMON_STORAGE_FILE_SYSTEM_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/storage/paths.h"

namespace gradmesh {

// A file that is open for reading, and is closed on destruction. Errors name its path.
class File {
 public:
  virtual ~File() = default;

  virtual absl::StatusOr<int64_t> Size() const = 0;
  // Returns the number of bytes read, which is short only at the end of the file.
  virtual absl::StatusOr<int64_t> ReadAt(int64_t offset, std::span<char> buffer) const = 0;
  // Maps the whole file into memory, read-only. The view stays valid after this object is
  // destroyed.
  virtual absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const = 0;
  // Returns the path at which the open file really is, with all links resolved.
  virtual std::string Location() const = 0;
};

// A file on a disk that is changed in place. Only one host may have it open, because NFS writes
// whole pages, and with them old copies of the bytes that another host has written.
class MutableFile : public File {
 public:
  virtual absl::Status WriteAt(int64_t offset, std::string_view bytes) = 0;
  virtual absl::Status Resize(int64_t size) = 0;
  virtual absl::Status Sync() = 0;
};

// A new file. No reader sees it before Commit, and destroying the writer earlier leaves nothing
// behind. After an error, a writer is of no further use. It is not thread-safe.
class Writer {
 public:
  // The most bytes that RewriteStart takes.
  static constexpr int64_t kLongestStart = 100'000'000;

  virtual ~Writer() = default;

  virtual absl::Status Append(std::string_view bytes) = 0;
  // Appends the first `bytes` bytes of a file. An object store may copy them by itself.
  virtual absl::Status AppendFile(const File& file, int64_t bytes);
  // Replaces the bytes of the first call of Append by as many others, as for a header that holds
  // a checksum of the rest.
  virtual absl::Status RewriteStart(std::string_view bytes) = 0;
  // Puts the file in place of any earlier one. It is durable when this returns. After an error or
  // a crash, a reader finds the earlier file or the new one, whole.
  virtual absl::Status Commit() = 0;
};

// An exclusive lock among all hosts. Destroying it removes its file.
class FileLock {
 public:
  virtual ~FileLock() = default;
};

// A missing path gives NOT_FOUND, and storage that cannot be reached an outage (IsOutage in
// common/base/status.h). No error is INVALID_ARGUMENT, since only the caller knows whether the user
// chose the path. Implementations are thread-safe.
//
// In an object store, a folder exists only while there is a file in it.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  virtual absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) = 0;
  // Begins a file, and makes its folders. If `expected_bytes` cannot fit, it fails at once.
  virtual absl::StatusOr<std::unique_ptr<Writer>> Create(const std::string& path,
                                                         int64_t expected_bytes) = 0;
  // Returns false only if the storage has answered that nothing is at the path.
  virtual absl::StatusOr<bool> Exists(const std::string& path) = 0;
  // Returns the names in a folder, sorted.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& directory) = 0;
  // Returns the paths that match a shell pattern, sorted.
  virtual absl::StatusOr<std::vector<std::string>> Glob(const std::string& pattern) = 0;
  // Moves a file within one store, in place of any at `to`, where it appears whole. An object
  // store copies it, so a crash may leave both. Only a disk can move a folder, which replaces none
  // that has entries.
  virtual absl::Status Move(const std::string& from, const std::string& to) = 0;
  // Removes a file or a whole folder. A missing path is not an error.
  virtual absl::Status RemoveAll(const std::string& path) = 0;
  // Removes what killed writers have left of these files, and of any files in these folders. A
  // writer that is still alive then fails. All paths must be in one store.
  virtual absl::Status RemoveDrafts(const std::vector<std::string>& paths) = 0;
  // Takes the lock whose file is `path`, and writes `owner` into that file. Returns ALREADY_EXISTS
  // if another process holds it. The lock of a dead process is free on a disk. In an object store
  // it is taken over after a wait of some seconds, or at once if it has the same owner.
  virtual absl::StatusOr<std::unique_ptr<FileLock>> Lock(const std::string& path,
                                                         const std::string& owner) = 0;

  // The remaining methods have work to do only on a disk.

  // Opens a file to change it in place, and creates it if need be. An object store returns
  // UNIMPLEMENTED, but see log_spool.h.
  virtual absl::StatusOr<std::unique_ptr<MutableFile>> Edit(const std::string& path) = 0;
  virtual absl::Status MakeDirectories(const std::string& path) = 0;
  // Makes the creations, moves and removals in a folder survive a crash.
  virtual absl::Status SyncDirectory(const std::string& path) = 0;
  // Fails if so many more bytes in a folder would take the last of its disk's space. That space is
  // kept for the small writes by which users free more, such as that of a deletion.
  virtual absl::Status CheckRoom(const std::string& directory, int64_t bytes) = 0;
};

// Returns whether an errno means that a mount cannot be reached, which is an outage.
bool IsLostMount(int error);

// Returns this host's disks and mounts. It lives as long as the process.
FileSystem& LocalFileSystem();

// Returns the file system that takes both paths of this host and URLs. It lives as long as the
// process, and loads the library for S3 when it is first given a URL.
FileSystem& AnyFileSystem();

// Reads a whole file. Returns OUT_OF_RANGE if it has more than `limit` bytes.
absl::StatusOr<std::string> ReadFile(FileSystem& files, const std::string& path, int64_t limit);

// Opens a file for `read`. If the file is an object that is replaced meanwhile, as logs and locks
// often are, it starts again a few times.
absl::Status ReadLatest(FileSystem& files, const std::string& path,
                        absl::FunctionRef<absl::Status(const File&)> read);

// Reads a file of any size, a megabyte at a time.
absl::Status ForEachPiece(const File& file, absl::FunctionRef<void(std::string_view)> take);

// WriteFile and CopyFile write a whole file by the rules of Writer::Commit.
absl::Status WriteFile(FileSystem& files, const std::string& path, std::string_view contents);
absl::Status CopyFile(FileSystem& files, const std::string& from, const std::string& to);

// Appends to a log without syncing it. The file must have only one writer.
absl::Status AppendToFile(FileSystem& files, const std::string& path, std::string_view contents);

// Acts as FileSystem::List, but finds no names in a folder that does not exist.
absl::StatusOr<std::vector<std::string>> ListIfExists(FileSystem& files,
                                                      const std::string& directory);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_FILE_SYSTEM_H_
