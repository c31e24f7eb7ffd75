#include "common/system/security/private_files.h"

#include <sys/stat.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "re2/re2.h"

namespace gradmesh {
namespace {

// Returns whether a folder above the path lets nobody but its owner through.
bool LiesInClosedFolder(const std::string& path) {
  std::error_code error;
  std::filesystem::path folder = std::filesystem::canonical(path, error);
  while (folder.has_relative_path()) {
    folder = folder.parent_path();
    struct stat info = {};
    if (stat(folder.c_str(), &info) == 0 && (info.st_mode & (S_IXGRP | S_IXOTH)) == 0) return true;
  }
  return false;
}

}  // namespace

absl::StatusOr<mode_t> SetUmask(std::string_view octal) {
  mode_t mask = 0;
  if (!RE2::FullMatch(octal, "0{0,2}([0-7]{2})", RE2::Octal(&mask))) {
    return BadInput("--umask is ", Quoted(octal),
                    ", but it must be octal and withhold nothing from the owner, such as 027");
  }
  umask(mask);
  return mask;
}

std::string CurrentUmask() {
  const mode_t mask = umask(S_IRWXG | S_IRWXO);
  umask(mask);
  return absl::StrFormat("%03o", mask & (S_IRWXG | S_IRWXO));
}

absl::Status Withhold(mode_t mask, const std::string& path) {
  struct stat info = {};
  if (stat(path.c_str(), &info) != 0) {
    if (errno == ENOENT || errno == ENOTDIR) return absl::OkStatus();
    return SystemError(errno, "cannot open ", path);
  }
  if ((info.st_mode & mask) == 0) return absl::OkStatus();
  const mode_t wanted = info.st_mode & ALLPERMS & ~mask;
  // On NFS, only the server knows who may change a mode. Some other mounts ignore the change.
  const std::string cause =
      chmod(path.c_str(), wanted) == 0 ? "its file system ignores chmod" : std::strerror(errno);
  if ((stat(path.c_str(), &info) == 0 && (info.st_mode & mask) == 0) || LiesInClosedFolder(path)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s is open to other Unix users, and cannot be closed: %s. Have its owner (uid %d) run "
      "chmod %o on it, or mount it with that mode. To leave it open, give --umask %03o",
      path, cause, info.st_uid, wanted, mask & ~info.st_mode));
}

}  // namespace gradmesh
