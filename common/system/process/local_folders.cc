#include "common/system/process/local_folders.h"

#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/storage/paths.h"

namespace gradmesh {

bool IsFull(const std::string& folder, int64_t bytes) {
  constexpr fsfilcnt_t kFewFiles = 32;
  struct statvfs room = {};
  if (statvfs(folder.c_str(), &room) != 0) return false;
  // A file system without a limit reports a total of 0.
  return (room.f_blocks > 0 && room.f_bavail * room.f_frsize < static_cast<uint64_t>(bytes)) ||
         (room.f_files > 0 && room.f_favail < kFewFiles);
}

absl::Status CheckTemporarySpace(const std::string& folder) {
  constexpr int64_t kLeastBytes = 1'000'000;
  if (!IsFull(folder, kLeastBytes)) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("the folder for temporary files, ", folder,
                   ", is full; free some space, or point TMPDIR at another disk"));
}

absl::Status MakePrivateDirectory(const std::string& path) {
  std::error_code ignored;
  std::filesystem::create_directories(ParentOf(path), ignored);
  struct stat found = {};
  if ((mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) || lstat(path.c_str(), &found) != 0) {
    return SystemError(errno, "cannot make ", path);
  }
  if (S_ISDIR(found.st_mode) && found.st_uid == geteuid() && chmod(path.c_str(), S_IRWXU) == 0) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(path + " exists, and is not a folder of this user");
}

}  // namespace gradmesh
