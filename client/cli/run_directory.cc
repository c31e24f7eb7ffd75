#include "client/cli/run_directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "common/base/status.h"
#include "common/storage/job_files.h"

namespace gradmesh::cli {
namespace {

constexpr std::array kLogs = {job_files::kMetrics, job_files::kHistory, job_files::kStatus,
                              job_files::kAttempts};

std::string FolderName(std::string name) {
  std::ranges::replace_if(name, [](char c) { return !absl::ascii_isalnum(c) && c != '_'; }, '-');
  return name;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RunDirectory>> RunDirectory::Claim(const std::string& path,
                                                                  const std::string& job_name) {
  if (!path.empty()) return AsBadInput(TryToClaim(path));
  for (int number = 1;; ++number) {
    auto claimed = TryToClaim(
        absl::StrCat("runs/", FolderName(job_name), number == 1 ? "" : absl::StrCat("-", number)));
    if (!absl::IsAlreadyExists(claimed.status())) return claimed;
  }
}

absl::StatusOr<std::unique_ptr<RunDirectory>> RunDirectory::TryToClaim(const std::string& path) {
  FileSystem& files = LocalFileSystem();
  const bool is_new = !files.Exists(path);
  GM_RETURN_IF_ERROR(files.MakeDirectories(path));
  const int lock = open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  absl::Cleanup unlock = [lock] { close(lock); };
  if (lock < 0 || access(path.c_str(), W_OK) != 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot write in ", path, ": ", std::strerror(errno)));
  }
  if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::AlreadyExistsError(path + " is in use by another run; choose another --out");
  }
  for (const auto& names : {job_files::kModel, kLogs}) {
    for (const std::string_view name : names) {
      if (!files.Exists(JoinPath(path, name))) continue;
      return absl::AlreadyExistsError(
          absl::StrCat(path, " already has ", name, ", from an earlier run; choose another --out"));
    }
  }
  std::move(unlock).Cancel();
  return std::unique_ptr<RunDirectory>(new RunDirectory(path, lock, is_new));
}

RunDirectory::~RunDirectory() {
  FileSystem& files = LocalFileSystem();
  if (!keep_ && !files.Exists(JoinPath(path_, job_files::kMetrics))) {
    for (const std::string_view name : kLogs) files.RemoveAll(JoinPath(path_, name)).IgnoreError();
    if (is_new_) rmdir(path_.c_str());
  }
  close(lock_);
}

}  // namespace gradmesh::cli
