#include "client/cli/local/run_directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "client/cli/local/empty_folder.h"
#include "common/base/status.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/model_files.h"
#include "common/checkpoint/trained_model.h"
#include "common/storage/job_files.h"
#include "re2/re2.h"

namespace gradmesh::cli {
namespace {

constexpr std::array kLogs = {job_files::kMetrics,     job_files::kHistory,
                              job_files::kStatus,      job_files::kAttempts,
                              job_files::kCheckpoints, job_files::kTensorBoard};
// How long --resume waits for the daemons of a killed run to exit and release the folder's lock.
constexpr absl::Duration kLongestTeardown = absl::Seconds(10);

std::string FolderName(std::string name) {
  std::ranges::replace_if(name, [](char c) { return !absl::ascii_isalnum(c) && c != '_'; }, '-');
  return name;
}

// Returns whether gradmesh has run in `path`. Other programs also write files with names such as
// job.log, so this looks at their contents.
bool HoldsRun(FileSystem& files, const std::string& path) {
  static const LazyRE2 first_event = {
      R"(^\d{4}-\d\d-\d\dT[\d:.]{12}Z (queued|preparing|paused|failed|cancelled): )"};
  std::string start(64, '\0');
  const auto log = files.Open(JoinPath(path, job_files::kHistory));
  if (log.ok() && (*log)->ReadAt(0, start).ok() && RE2::PartialMatch(start, *first_event)) {
    return true;
  }
  return std::ranges::any_of(checkpoint::List(files, path).value_or(std::vector<v1::Checkpoint>()),
                             [](const v1::Checkpoint& each) { return each.bytes() > 0; });
}

// Returns the file names of the model that a run has published in `path`, or had begun to publish.
std::vector<std::string> FilesOfEarlierModel(FileSystem& files, const std::string& path) {
  std::vector<std::string> folders = {path};
  const std::string attempts = JoinPath(path, job_files::kAttempts);
  for (const std::string& name : files.List(attempts).value_or(std::vector<std::string>())) {
    folders.push_back(JoinPath(attempts, name));
  }
  std::vector<std::string> names;
  for (const std::string& folder : folders) {
    if (const auto manifest = checkpoint::ReadModelManifest(files, folder); manifest.ok()) {
      std::ranges::copy(checkpoint::ModelFiles(manifest->job()), std::back_inserter(names));
    }
  }
  return names;
}

// Returns one of the files `present` in `path` that no run there has written, if there is any.
std::optional<std::string> FindForeignFile(FileSystem& files, const std::string& path,
                                           std::vector<std::string> present) {
  // An empty folder holds nothing that the job could overwrite.
  std::erase_if(present, [&](const std::string& name) {
    return CheckIsNewOrEmpty(JoinPath(path, name)).ok();
  });
  if (present.empty()) return std::nullopt;
  if (!HoldsRun(files, path)) return present[0];
  std::vector<std::string> own = FilesOfEarlierModel(files, path);
  own.insert(own.end(), kLogs.begin(), kLogs.end());
  own.emplace_back(job_files::kProfile);
  for (const std::string& name : present) {
    if (std::ranges::count(own, name) == 0) return name;
  }
  return std::nullopt;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RunDirectory>> RunDirectory::Claim(const std::string& path,
                                                                  const v1::JobSpec& job,
                                                                  bool resume) {
  if (!path.empty()) return AsBadInput(TryToClaim(path, job, resume));
  const auto numbered = [&](int number) {
    return absl::StrCat("runs/", FolderName(job.name()),
                        number == 1 ? "" : absl::StrCat("-", number));
  };
  for (int number = 1;; ++number) {
    if (resume && LocalFileSystem().Exists(numbered(number + 1)).value_or(false)) continue;
    auto claimed = TryToClaim(numbered(number), job, resume);
    if (resume || !absl::IsAlreadyExists(claimed.status())) return claimed;
  }
}

absl::StatusOr<std::unique_ptr<RunDirectory>> RunDirectory::TryToClaim(const std::string& path,
                                                                       const v1::JobSpec& job,
                                                                       bool resume) {
  FileSystem& files = LocalFileSystem();
  const bool is_new = !files.Exists(path).value_or(true);
  GM_RETURN_IF_ERROR(files.MakeDirectories(path));
  // The daemons inherit this descriptor, so the lock lasts until they have exited too, even if this
  // process is killed.
  int lock = open(path.c_str(), O_RDONLY | O_DIRECTORY);
  const absl::Cleanup unlock = [&lock] { close(lock); };
  if (lock < 0 || access(path.c_str(), W_OK) != 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot write in ", path, ": ", std::strerror(errno)));
  }
  const absl::Time deadline = absl::Now() + (resume ? kLongestTeardown : absl::ZeroDuration());
  while (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (absl::Now() >= deadline) {
      return absl::AlreadyExistsError(path + " is in use by another run; choose another --out");
    }
    absl::SleepFor(absl::Milliseconds(20));
  }
  std::vector<std::string> names = checkpoint::ModelFiles(job);
  names.insert(names.end(), kLogs.begin(), kLogs.end());
  if (job.has_profile()) names.emplace_back(job_files::kProfile);
  std::erase_if(names, [&](const std::string& name) {
    return !files.Exists(JoinPath(path, name)).value_or(true);
  });
  if (!names.empty() && !resume) {
    return absl::AlreadyExistsError(
        absl::StrCat(path, " already has ", names[0],
                     "; choose another --out, or give --resume to continue an earlier run"));
  }
  if (const std::optional<std::string> foreign = FindForeignFile(files, path, names)) {
    return BadInput("cannot resume: ", path, " has ", *foreign,
                    ", which no run in that folder has written; move it, or choose another --out");
  }
  std::unique_ptr<RunDirectory> directory(new RunDirectory(path, std::exchange(lock, -1), is_new));
  if (!names.empty()) directory->Keep();
  return directory;
}

RunDirectory::~RunDirectory() {
  FileSystem& files = LocalFileSystem();
  if (!keep_ && !files.Exists(JoinPath(path_, job_files::kMetrics)).value_or(true)) {
    for (const std::string_view name : kLogs) files.RemoveAll(JoinPath(path_, name)).IgnoreError();
    if (is_new_) rmdir(path_.c_str());
  }
  close(lock_);
}

}  // namespace gradmesh::cli
