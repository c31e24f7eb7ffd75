#include "common/storage/forwarding_file_system.h"

#include <type_traits>

namespace gradmesh {

template <typename Method, typename... Arguments>
auto ForwardingFileSystem::ForwardCall(Access access, Method method, const std::string& path,
                                       const Arguments&... arguments) {
  using Result = std::invoke_result_t<Method, FileSystem&, std::string, Arguments...>;
  Result result;
  const absl::Status status = Forward({&path, 1}, access, [&](FileSystem& files) {
    result = (files.*method)(path, arguments...);
    if constexpr (std::is_same_v<Result, absl::Status>) {
      return result;
    } else {
      return result.status();
    }
  });
  return status.ok() ? std::move(result) : Result(status);
}

absl::StatusOr<std::unique_ptr<File>> ForwardingFileSystem::Open(const std::string& path) {
  return ForwardCall(Access::kRead, &FileSystem::Open, path);
}

absl::StatusOr<std::unique_ptr<Writer>> ForwardingFileSystem::Create(const std::string& path,
                                                                     int64_t expected_bytes) {
  return ForwardCall(Access::kWrite, &FileSystem::Create, path, expected_bytes);
}

absl::StatusOr<bool> ForwardingFileSystem::Exists(const std::string& path) {
  return ForwardCall(Access::kRead, &FileSystem::Exists, path);
}

absl::StatusOr<std::vector<std::string>> ForwardingFileSystem::List(const std::string& directory) {
  return ForwardCall(Access::kRead, &FileSystem::List, directory);
}

absl::StatusOr<std::vector<std::string>> ForwardingFileSystem::Glob(const std::string& pattern) {
  return ForwardCall(Access::kRead, &FileSystem::Glob, pattern);
}

absl::Status ForwardingFileSystem::Move(const std::string& from, const std::string& to) {
  return Forward(std::vector{from, to}, Access::kWrite,
                 [&](FileSystem& files) { return files.Move(from, to); });
}

absl::Status ForwardingFileSystem::RemoveAll(const std::string& path) {
  return ForwardCall(Access::kWrite, &FileSystem::RemoveAll, path);
}

absl::Status ForwardingFileSystem::RemoveDrafts(const std::vector<std::string>& paths) {
  if (paths.empty()) return absl::OkStatus();
  return Forward(paths, Access::kWrite,
                 [&](FileSystem& files) { return files.RemoveDrafts(paths); });
}

absl::StatusOr<std::unique_ptr<FileLock>> ForwardingFileSystem::Lock(const std::string& path,
                                                                     const std::string& owner) {
  return ForwardCall(Access::kWrite, &FileSystem::Lock, path, owner);
}

absl::StatusOr<std::unique_ptr<MutableFile>> ForwardingFileSystem::Edit(const std::string& path) {
  return ForwardCall(Access::kWrite, &FileSystem::Edit, path);
}

absl::Status ForwardingFileSystem::MakeDirectories(const std::string& path) {
  return ForwardCall(Access::kWrite, &FileSystem::MakeDirectories, path);
}

absl::Status ForwardingFileSystem::SyncDirectory(const std::string& path) {
  return ForwardCall(Access::kWrite, &FileSystem::SyncDirectory, path);
}

absl::Status ForwardingFileSystem::CheckRoom(const std::string& directory, int64_t bytes) {
  return ForwardCall(Access::kWrite, &FileSystem::CheckRoom, directory, bytes);
}

}  // namespace gradmesh
