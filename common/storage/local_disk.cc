// LocalFileSystem: this host's disks and mounts, through the system calls of POSIX.

#include <fcntl.h>
#include <glob.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <optional>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/disk.h"

namespace gradmesh {
namespace {

// CheckRoom keeps this much space free, or a sixteenth of a smaller disk.
constexpr int64_t kReservedBytes = 64'000'000;

absl::Status PathError(int error, std::string_view verb, std::string_view path) {
  absl::Status status = SystemError(error, "cannot ", verb, " ", path);
  if (error == ENOENT || error == ENOTDIR) return absl::NotFoundError(status.message());
  return IsLostMount(error) ? OutageError(status.message()) : status;
}

absl::Status Check(bool ok, std::string_view verb, std::string_view path) {
  return ok ? absl::OkStatus() : PathError(errno, verb, path);
}

absl::Status Check(const std::error_code& error, std::string_view verb, std::string_view path) {
  return error ? PathError(error.value(), verb, path) : absl::OkStatus();
}

class PosixFile final : public MutableFile {
 public:
  PosixFile(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}
  PosixFile(const PosixFile&) = delete;
  PosixFile& operator=(const PosixFile&) = delete;
  ~PosixFile() override { close(descriptor_); }

  absl::StatusOr<int64_t> Size() const override {
    struct stat info;
    GM_RETURN_IF_ERROR(Check(fstat(descriptor_, &info) == 0, "read", path_));
    if (S_ISREG(info.st_mode)) return info.st_size;
    return absl::FailedPreconditionError(absl::StrCat(
        path_, S_ISDIR(info.st_mode) ? " is a folder, not a file" : " is not a regular file"));
  }

  absl::StatusOr<int64_t> ReadAt(int64_t offset, std::span<char> buffer) const override {
    int64_t done = 0;
    while (done < std::ssize(buffer)) {
      const ssize_t count = TEMP_FAILURE_RETRY(
          pread(descriptor_, buffer.data() + done, buffer.size() - done, offset + done));
      GM_RETURN_IF_ERROR(Check(count >= 0, "read", path_));
      if (count == 0) break;
      done += count;
    }
    return done;
  }

  absl::Status WriteAt(int64_t offset, std::string_view bytes) override {
    while (!bytes.empty()) {
      const ssize_t count =
          TEMP_FAILURE_RETRY(pwrite(descriptor_, bytes.data(), bytes.size(), offset));
      GM_RETURN_IF_ERROR(Check(count >= 0, "write", path_));
      bytes.remove_prefix(count);
      offset += count;
    }
    return absl::OkStatus();
  }

  absl::Status Resize(int64_t size) override {
    return Check(ftruncate(descriptor_, size) == 0, "resize", path_);
  }

  absl::Status Sync() override { return Check(fsync(descriptor_) == 0, "sync", path_); }

  absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const override {
    GM_ASSIGN_OR_RETURN(const int64_t size, Size());
    if (size == 0) return std::make_shared<const std::string_view>();
    void* start = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor_, 0);
    GM_RETURN_IF_ERROR(Check(start != MAP_FAILED, "map", path_));
    return std::shared_ptr<const std::string_view>(
        new std::string_view(static_cast<const char*>(start), size),
        [start](const std::string_view* view) {
          munmap(start, view->size());
          delete view;
        });
  }

  std::string Location() const override {
    std::error_code error;
    return std::filesystem::read_symlink(absl::StrCat("/proc/self/fd/", descriptor_), error);
  }

 private:
  const int descriptor_;
  const std::string path_;
};

// NFS passes a lock on to its server only if it is on a regular file that is open for writing.
class PosixLock final : public FileLock {
 public:
  static absl::StatusOr<std::unique_ptr<FileLock>> Take(const std::string& path,
                                                        const std::string& owner) {
    for (;;) {
      // Child processes inherit the descriptor, so the lock lasts until they have exited too.
      const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW, 0666);
      GM_RETURN_IF_ERROR(Check(descriptor >= 0, "write", path));
      auto lock = std::make_unique<PosixLock>(descriptor, path);
      // Some file systems have no locks. There, the earlier holder finds the new owner in the file.
      if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        return absl::AlreadyExistsError(path + " is locked by another process");
      }
      if (!lock->IsAtPath()) continue;  // The earlier holder has removed the file meanwhile.
      lock->owner_ = owner;
      GM_RETURN_IF_ERROR(lock->file_.WriteAt(0, owner));
      GM_RETURN_IF_ERROR(lock->file_.Resize(std::ssize(owner)));
      GM_RETURN_IF_ERROR(lock->file_.Sync());
      return lock;
    }
  }

  PosixLock(int descriptor, const std::string& path)
      : descriptor_(descriptor), path_(path), file_(descriptor, path) {}
  PosixLock(const PosixLock&) = delete;
  PosixLock& operator=(const PosixLock&) = delete;
  ~PosixLock() override {
    if (IsAtPath() && IsStillOwn()) unlink(path_.c_str());
  }

 private:
  bool IsAtPath() const {
    struct stat own = {};
    struct stat named = {};
    return fstat(descriptor_, &own) == 0 && stat(path_.c_str(), &named) == 0 &&
           own.st_ino == named.st_ino;
  }

  // Where there are no locks, another process may have written itself into the file. The path is
  // opened anew, because only then does NFS drop its cached copy.
  bool IsStillOwn() const {
    if (!owner_) return false;
    const absl::StatusOr<std::string> found = ReadFile(LocalFileSystem(), path_, /*limit=*/1000);
    return found.ok() && (found->empty() || *found == *owner_);
  }

  const int descriptor_;
  const std::string path_;
  PosixFile file_;
  std::optional<std::string> owner_;  // This is set once the lock is held.
};

absl::StatusOr<std::unique_ptr<PosixFile>> OpenWithFlags(const std::string& path, int flags) {
  // Without O_NONBLOCK, opening a pipe would wait for ever.
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666);
  GM_RETURN_IF_ERROR(Check(descriptor >= 0, "open", path));
  auto file = std::make_unique<PosixFile>(descriptor, path);
  GM_RETURN_IF_ERROR(file->Size().status());
  return file;
}

class PosixDisk final : public Disk {
 public:
  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    return OpenWithFlags(path, O_RDONLY);
  }

  absl::StatusOr<std::unique_ptr<MutableFile>> Edit(const std::string& path) override {
    return OpenWithFlags(path, O_RDWR | O_CREAT);
  }

  absl::StatusOr<bool> Exists(const std::string& path) override {
    if (access(path.c_str(), F_OK) == 0) return true;
    if (errno == ENOENT || errno == ENOTDIR || errno == ENAMETOOLONG) return false;
    return PathError(errno, "open", path);
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) override {
    std::error_code error;
    std::vector<std::string> names;
    for (std::filesystem::directory_iterator entry(directory, error), end; !error && entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    GM_RETURN_IF_ERROR(Check(error, "list", directory));
    std::ranges::sort(names);
    return names;
  }

  absl::StatusOr<std::vector<std::string>> Glob(const std::string& pattern) override {
    glob_t found = {};
    // A folder that is closed to this user has no matches, as in a shell. Any other failure to list
    // one would silently leave files out.
    thread_local int failure = 0;
    const auto is_failure = [](const char* /*folder*/, int error) {
      failure = error;
      return static_cast<int>(error != ENOENT && error != ENOTDIR && error != EACCES &&
                              error != ELOOP && error != ENAMETOOLONG);
    };
    const bool has_failed = glob(pattern.c_str(), GLOB_NOSORT, is_failure, &found) == GLOB_ABORTED;
    std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
    globfree(&found);
    if (has_failed) return PathError(failure, "list", pattern);
    std::ranges::sort(paths);
    return paths;
  }

  absl::Status MakeDirectories(const std::string& path) override {
    std::error_code error;
    std::filesystem::create_directories(path, error);
    return Check(error, "make the folder", path);
  }

  absl::Status Move(const std::string& from, const std::string& to) override {
    if (rename(from.c_str(), to.c_str()) == 0) return absl::OkStatus();
    const int error = errno;
    return PathError(error, "rename", absl::StrCat(from, " to ", to));
  }

  absl::Status RemoveAll(const std::string& path) override {
    std::error_code error;
    std::filesystem::remove_all(path, error);
    return error == std::errc::not_a_directory ? absl::OkStatus() : Check(error, "remove", path);
  }

  absl::Status SyncDirectory(const std::string& path) override {
    const int descriptor = open(path.c_str(), O_CLOEXEC | O_RDONLY | O_DIRECTORY);
    GM_RETURN_IF_ERROR(Check(descriptor >= 0, "open", path));
    return PosixFile(descriptor, path).Sync();
  }

  absl::StatusOr<std::unique_ptr<FileLock>> Lock(const std::string& path,
                                                 const std::string& owner) override {
    return PosixLock::Take(path, owner);
  }

  absl::Status CheckRoom(const std::string& directory, int64_t bytes) override {
    struct statvfs disk = {};
    // A file system that states no size reports a lack of space when it is written to.
    if (statvfs(directory.c_str(), &disk) != 0 || disk.f_blocks == 0) return absl::OkStatus();
    const auto in_bytes = [&](uint64_t blocks) {
      return static_cast<int64_t>(std::min(blocks, INT64_MAX / disk.f_frsize) * disk.f_frsize);
    };
    const int64_t room =
        in_bytes(disk.f_bavail) - std::min(kReservedBytes, in_bytes(disk.f_blocks) / 16);
    if (bytes <= room) return absl::OkStatus();
    return PathError(ENOSPC, absl::StrCat("write ", FormatBytes(bytes), " more in"), directory);
  }
};

}  // namespace

bool IsLostMount(int error) {
  return error == ESTALE || error == ENOTCONN || error == ETIMEDOUT || error == EHOSTDOWN ||
         error == EHOSTUNREACH;
}

FileSystem& LocalFileSystem() {
  static auto* const files = new PosixDisk;
  return *files;
}

}  // namespace gradmesh
