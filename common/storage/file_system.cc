#include "common/storage/file_system.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>

#include "common/base/status.h"
#include "common/base/text.h"

namespace gradmesh {
namespace {

absl::Status PathError(int error, std::string_view verb, std::string_view path) {
  const std::string message = absl::StrCat("cannot ", verb, " ", path, ": ", std::strerror(error));
  // The code is never INVALID_ARGUMENT: only the caller knows whether the user chose this path.
  return error == ENOENT ? absl::NotFoundError(message) : absl::UnavailableError(message);
}

absl::Status Check(bool ok, std::string_view verb, std::string_view path) {
  return ok ? absl::OkStatus() : PathError(errno, verb, path);
}

absl::Status Check(const std::error_code& error, std::string_view verb, std::string_view path) {
  return error ? PathError(error.value(), verb, path) : absl::OkStatus();
}

class PosixFile final : public File {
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

class PosixFileSystem final : public FileSystem {
 public:
  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path, Mode mode) override {
    // Without O_NONBLOCK, opening a pipe would wait for ever.
    const int flags = O_CLOEXEC | O_NONBLOCK | (mode == Mode::kRead ? O_RDONLY : O_RDWR | O_CREAT);
    const int descriptor = open(path.c_str(), flags, 0666);
    GM_RETURN_IF_ERROR(Check(descriptor >= 0, "open", path));
    auto file = std::make_unique<PosixFile>(descriptor, path);
    GM_RETURN_IF_ERROR(file->Size().status());
    return file;
  }

  bool Exists(const std::string& path) override { return access(path.c_str(), F_OK) == 0; }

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

  std::vector<std::string> Glob(const std::string& pattern) override {
    glob_t found = {};
    glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);
    std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
    globfree(&found);
    std::ranges::sort(paths);
    return paths;
  }

  absl::Status MakeDirectories(const std::string& path) override {
    std::error_code error;
    std::filesystem::create_directories(path, error);
    return Check(error, "make the folder", path);
  }

  absl::Status Rename(const std::string& from, const std::string& to) override {
    if (rename(from.c_str(), to.c_str()) == 0) return absl::OkStatus();
    const int error = errno;
    return PathError(error, "rename", absl::StrCat(from, " to ", to));
  }

  absl::Status RemoveAll(const std::string& path) override {
    std::error_code error;
    std::filesystem::remove_all(path, error);
    return Check(error, "remove", path);
  }

  absl::Status SyncDirectory(const std::string& path) override {
    const int descriptor = open(path.c_str(), O_CLOEXEC | O_RDONLY | O_DIRECTORY);
    GM_RETURN_IF_ERROR(Check(descriptor >= 0, "open", path));
    return PosixFile(descriptor, path).Sync();
  }
};

}  // namespace

FileSystem& LocalFileSystem() {
  static auto* const files = new PosixFileSystem;
  return *files;
}

std::string JoinPath(std::string_view directory, std::string_view name) {
  return absl::StrCat(directory, directory.ends_with('/') ? "" : "/", name);
}

absl::StatusOr<std::string> ReadFile(FileSystem& files, const std::string& path, int64_t limit) {
  GM_ASSIGN_OR_RETURN(const auto file, files.Open(path, FileSystem::Mode::kRead));
  GM_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  if (size > limit) {
    return absl::OutOfRangeError(
        absl::StrCat(path, " has ", FormatBytes(size), ", and the limit is ", FormatBytes(limit)));
  }
  std::string contents(size, '\0');
  GM_ASSIGN_OR_RETURN(const int64_t count, file->ReadAt(0, contents));
  contents.resize(count);
  return contents;
}

absl::Status ForEachPiece(const File& file, absl::FunctionRef<void(std::string_view)> take) {
  std::string buffer(1 << 20, '\0');
  for (int64_t offset = 0;;) {
    GM_ASSIGN_OR_RETURN(const int64_t count, file.ReadAt(offset, buffer));
    if (count == 0) return absl::OkStatus();
    take(std::string_view(buffer).substr(0, count));
    offset += count;
  }
}

bool IsInside(std::string_view path, std::string_view folder) {
  return JoinPath(path, "").starts_with(JoinPath(folder, ""));
}

std::string NormalPath(std::string_view path) {
  return std::filesystem::path(path).lexically_normal();
}

absl::Status WriteFile(FileSystem& files, const std::string& path, std::string_view contents) {
  GM_ASSIGN_OR_RETURN(const auto file, files.Open(path, FileSystem::Mode::kWrite));
  GM_RETURN_IF_ERROR(file->Resize(0));
  GM_RETURN_IF_ERROR(file->WriteAt(0, contents));
  return file->Sync();
}

absl::Status ReplaceFile(FileSystem& files, const std::string& path, std::string_view contents) {
  GM_RETURN_IF_ERROR(WriteFile(files, path + ".draft", contents));
  GM_RETURN_IF_ERROR(files.Rename(path + ".draft", path));
  return files.SyncDirectory(std::filesystem::absolute(path).parent_path());
}

absl::Status AppendToFile(FileSystem& files, const std::string& path, std::string_view contents) {
  GM_ASSIGN_OR_RETURN(const auto file, files.Open(path, FileSystem::Mode::kWrite));
  GM_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  return file->WriteAt(size, contents);
}

}  // namespace gradmesh
