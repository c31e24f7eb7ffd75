#include "worker/data/scratch_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <random>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/status.h"

namespace gradmesh::data {
namespace {

constexpr std::string_view kScratchPrefix = "gradmesh-prepare-";
constexpr std::string_view kScratchLockSuffix = ".lock";

absl::StatusOr<std::unique_ptr<ScratchFolder>> TakeScratch(const std::string& path) {
  GM_ASSIGN_OR_RETURN(auto lock, LocalFileSystem().Lock(absl::StrCat(path, kScratchLockSuffix),
                                                        absl::StrCat(getpid())));
  return std::make_unique<ScratchFolder>(path, std::move(lock));
}

absl::Status RemoveAbandonedScratch(const std::string& parent) {
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> names, LocalFileSystem().List(parent));
  for (const std::string& name : names) {
    if (!name.starts_with(kScratchPrefix) || !name.ends_with(kScratchLockSuffix)) continue;
    // Other users may have files of such names among the temporary files.
    const std::string lock = JoinPath(parent, name);
    struct stat info = {};
    if (lstat(lock.c_str(), &info) != 0 || info.st_uid != geteuid() || info.st_nlink != 1) continue;
    TakeScratch(std::string(absl::StripSuffix(lock, kScratchLockSuffix))).IgnoreError();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<ScratchFolder>> ScratchFolder::Make(std::string parent) {
  if (parent.empty()) {
    const char* const temporary = std::getenv("TMPDIR");
    parent = temporary != nullptr && *temporary != '\0' ? temporary : "/tmp";
  }
  parent = NormalPath(AbsolutePath(parent));
  GM_RETURN_IF_ERROR(LocalFileSystem().MakeDirectories(parent));
  GM_RETURN_IF_ERROR(RemoveAbandonedScratch(parent));
  for (std::random_device random;;) {
    auto folder = TakeScratch(
        JoinPath(parent, absl::StrFormat("%s%08x%08x", kScratchPrefix, random(), random())));
    // Another process may take the new lock first, in its search for abandoned folders.
    if (absl::IsAlreadyExists(folder.status())) continue;
    if (!folder.ok() || mkdir((*folder)->path().c_str(), 0700) == 0) return folder;
    return SystemError(errno, "cannot make a folder in ", parent);
  }
}

}  // namespace gradmesh::data
