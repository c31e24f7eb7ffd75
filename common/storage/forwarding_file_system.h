#ifndef GRADMESH_COMMON_STORAGE_FORWARDING_FILE_SYSTEM_H_
#define GRADMESH_COMMON_STORAGE_FORWARDING_FILE_SYSTEM_H_

#include <memory>
#include <string>
#include <vector>

#include "common/storage/file_system.h"

namespace gradmesh {

// The base of a file system that passes its calls on to another. Every call goes through Forward,
// which may check it or choose where it goes.
class ForwardingFileSystem : public FileSystem {
 public:
  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override;
  absl::StatusOr<std::unique_ptr<Writer>> Create(const std::string& path,
                                                 int64_t expected_bytes) override;
  absl::StatusOr<bool> Exists(const std::string& path) override;
  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) override;
  absl::StatusOr<std::vector<std::string>> Glob(const std::string& pattern) override;
  absl::Status Move(const std::string& from, const std::string& to) override;
  absl::Status RemoveAll(const std::string& path) override;
  absl::Status RemoveDrafts(const std::vector<std::string>& paths) override;
  absl::StatusOr<std::unique_ptr<FileLock>> Lock(const std::string& path,
                                                 const std::string& owner) override;
  absl::StatusOr<std::unique_ptr<MutableFile>> Edit(const std::string& path) override;
  absl::Status MakeDirectories(const std::string& path) override;
  absl::Status SyncDirectory(const std::string& path) override;
  absl::Status CheckRoom(const std::string& directory, int64_t bytes) override;

 protected:
  enum class Access : uint8_t { kRead, kWrite };
  using Call = absl::FunctionRef<absl::Status(FileSystem&)>;

  // Runs `call` on the file system that has `paths`, of which there is at least one. If this
  // returns an error, the call's own result is dropped.
  virtual absl::Status Forward(std::span<const std::string> paths, Access access, Call call) = 0;

 private:
  template <typename Method, typename... Arguments>
  auto ForwardCall(Access access, Method method, const std::string& path,
                   const Arguments&... arguments);
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_STORAGE_FORWARDING_FILE_SYSTEM_H_
