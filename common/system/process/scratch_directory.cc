#include "common/system/process/scratch_directory.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/storage/file_system.h"
#include "common/system/process/local_folders.h"

namespace gradmesh {

absl::StatusOr<std::unique_ptr<ScratchDirectory>> ScratchDirectory::Create() {
  // A socket's path has at most 107 bytes. Open MPI and the loader cut paths at spaces and colons,
  // and gRPC at commas.
  constexpr size_t kLongestParent = 60;
  const char* parent = std::getenv("TMPDIR");
  if (parent == nullptr || *parent != '/' || std::strlen(parent) > kLongestParent ||
      !IsUtf8(parent) || std::strpbrk(parent, " :,") != nullptr) {
    parent = "/tmp";
  }
  GM_RETURN_IF_ERROR(CheckTemporarySpace(parent));
  std::string path = JoinPath(parent, "gradmesh-XXXXXX");
  if (mkdtemp(path.data()) == nullptr) {
    return SystemError(errno, "cannot make a folder in ", parent);
  }
  return std::unique_ptr<ScratchDirectory>(new ScratchDirectory(std::move(path)));
}

ScratchDirectory::~ScratchDirectory() { LocalFileSystem().RemoveAll(path_).IgnoreError(); }

}  // namespace gradmesh
