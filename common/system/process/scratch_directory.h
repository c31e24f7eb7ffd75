// Private temporary folders.

#ifndef GRADMESH_COMMON_SYSTEM_PROCESS_SCRATCH_DIRECTORY_H_
#define GRADMESH_COMMON_SYSTEM_PROCESS_SCRATCH_DIRECTORY_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace gradmesh {

// A temporary folder that only this user can enter, with a path short enough to hold Unix sockets.
// The destructor removes it with all its contents.
class ScratchDirectory {
 public:
  static absl::StatusOr<std::unique_ptr<ScratchDirectory>> Create();

  ScratchDirectory(const ScratchDirectory&) = delete;
  ScratchDirectory& operator=(const ScratchDirectory&) = delete;
  ~ScratchDirectory();

  const std::string& path() const { return path_; }

 private:
  explicit ScratchDirectory(std::string path) : path_(std::move(path)) {}

  const std::string path_;
};

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_PROCESS_SCRATCH_DIRECTORY_H_
