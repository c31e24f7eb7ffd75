#include "client/cli/local/run_directory.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "client/cli/local/empty_folder.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/model_files.h"
#include "common/checkpoint/trained_model.h"
#include "common/storage/job_files.h"
#include "common/storage/mount_guard.h"
#include "common/storage/weight_files.h"
#include "common/system/process/stop_signals.h"
#include "common/system/security/digest.h"
#include "re2/re2.h"

namespace gradmesh::cli {
namespace {

using Names = std::vector<std::string>;

constexpr std::array kLogs = {job_files::kMetrics,     job_files::kHistory,
                              job_files::kStatus,      job_files::kAttempts,
                              job_files::kCheckpoints, job_files::kTensorBoard};
// How long --resume waits for the daemons of a killed run to exit and release the folder's lock.
constexpr absl::Duration kLongestTeardown = absl::Seconds(10);
constexpr absl::Duration kBetweenLockChecks = absl::Seconds(1);

std::string FolderName(std::string name) {
  std::ranges::replace_if(name, [](char c) { return !absl::ascii_isalnum(c) && c != '_'; }, '-');
  return name;
}

// Returns whether gradmesh has run in `path`. Other programs also write files with names such as
// job.log, so this looks at their contents.
absl::StatusOr<bool> HoldsRun(FileSystem& files, const std::string& path) {
  static const LazyRE2 first_event = {
      R"(^\d{4}-\d\d-\d\dT[\d:.]{12}Z (queued|preparing|paused|failed|cancelled): )"};
  std::string start(64, '\0');
  const auto log = files.Open(JoinPath(path, job_files::kHistory));
  absl::Status read = log.ok() ? (*log)->ReadAt(0, start).status() : log.status();
  if (IsOutage(read)) return read;
  if (read.ok() && RE2::PartialMatch(start, *first_event)) return true;
  const auto checkpoints = checkpoint::List(files, path);
  if (IsOutage(checkpoints.status())) return checkpoints.status();
  return checkpoints.ok() && std::ranges::any_of(*checkpoints, [](const v1::Checkpoint& each) {
           return each.bytes() > 0;
         });
}

// Returns the file names of the model that `folder` describes, or none if it has no model.json.
absl::StatusOr<Names> FilesOfModelIn(FileSystem& files, const std::string& folder) {
  const auto manifest = checkpoint::ReadModelManifest(files, folder);
  if (IsOutage(manifest.status())) return manifest.status();
  if (!manifest.ok()) return Names();
  const auto program = checkpoint::ReadProgramFile(files, JoinPath(folder, job_files::kProgram));
  if (IsOutage(program.status())) return program.status();
  Names names = checkpoint::ModelFiles(manifest->job(), program.value_or(v1::Program()));
  // A model of version 1 has one file of weights, whatever its size.
  if (manifest->version() == 1) names.emplace_back(job_files::kWeights);
  return names;
}

// Returns the names that the runs in `path` have written there. Those include the files of a model
// that an attempt had begun to publish.
absl::StatusOr<Names> FilesOfEarlierRuns(FileSystem& files, const std::string& path) {
  GM_ASSIGN_OR_RETURN(const bool holds_run, HoldsRun(files, path));
  if (!holds_run) return Names();
  GM_ASSIGN_OR_RETURN(Names own, FilesOfModelIn(files, path));
  const std::string attempts = JoinPath(path, job_files::kAttempts);
  GM_ASSIGN_OR_RETURN(const Names numbers, ListIfExists(files, attempts));
  for (const std::string& number : numbers) {
    GM_ASSIGN_OR_RETURN(Names staged, FilesOfModelIn(files, JoinPath(attempts, number)));
    // Weights are published after model.json, so this attempt has published none.
    std::erase_if(staged, IsWeightsName);
    own.insert(own.end(), staged.begin(), staged.end());
  }
  own.insert(own.end(), kLogs.begin(), kLogs.end());
  own.emplace_back(job_files::kProfile);
  return own;
}

// Checks that `job` may write in `path`, and returns whether it would continue an earlier run.
absl::StatusOr<bool> CheckContents(FileSystem& files, const std::string& path,
                                   const v1::JobSpec& job, bool resume) {
  Names written = checkpoint::ModelFiles(job);
  written.insert(written.end(), kLogs.begin(), kLogs.end());
  if (job.has_profile()) written.emplace_back(job_files::kProfile);
  GM_ASSIGN_OR_RETURN(Names at_risk, ListIfExists(files, path));
  const bool has_lock = std::ranges::count(at_risk, job_files::kRunLock) > 0;
  // Publishing a model removes all other weights from its folder.
  std::erase_if(at_risk, [&](const std::string& name) {
    return std::ranges::count(written, name) == 0 && (job.has_apply() || !IsWeightsName(name));
  });
  if (at_risk.empty()) return false;
  if (!resume && has_lock) {
    return absl::AlreadyExistsError(
        absl::StrCat(path, " is in use by another run, or already has the files of a killed one; ",
                     "choose another --out, or give --resume to continue a killed run"));
  }
  if (!resume) {
    const auto first = std::ranges::find_first_of(written, at_risk);
    return absl::AlreadyExistsError(
        absl::StrCat(path, " already has ", first == written.end() ? at_risk[0] : *first,
                     "; choose another --out, or give --resume to continue an earlier run"));
  }
  GM_ASSIGN_OR_RETURN(const Names own, FilesOfEarlierRuns(files, path));
  for (const std::string& name : at_risk) {
    // An empty folder holds nothing that the job could overwrite.
    if (std::ranges::count(own, name) > 0 || CheckIsNewOrEmpty(JoinPath(path, name)).ok()) continue;
    return BadInput("cannot resume: ", path, " has ", name,
                    ", which no run in that folder has written; move it, or choose another --out");
  }
  return true;
}

absl::StatusOr<std::unique_ptr<FileLock>> LockFolder(FileSystem& files, const std::string& path,
                                                     const std::string& owner, bool resume) {
  const std::string file = JoinPath(path, job_files::kRunLock);
  if (IsUrl(path) && files.Exists(file).value_or(false)) {
    std::cerr << "waiting to see whether the run that has locked " << Printable(path)
              << " is still alive\n";
  }
  // A lock in a bucket is not inherited by daemons, and Lock itself outwaits a dead holder.
  const bool waits = resume && !IsUrl(path);
  const absl::Time deadline = absl::Now() + (waits ? kLongestTeardown : absl::ZeroDuration());
  for (;; absl::SleepFor(absl::Milliseconds(20))) {
    auto lock = files.Lock(file, owner);
    if (!absl::IsAlreadyExists(lock.status())) return lock;
    GM_RETURN_IF_ERROR(InterruptionBySignal());
    if (absl::Now() >= deadline) {
      return absl::AlreadyExistsError(path + " is in use by another run; choose another --out");
    }
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<RunDirectory>> RunDirectory::Claim(const std::string& path,
                                                                  const v1::JobSpec& job,
                                                                  bool resume) {
  if (!path.empty()) {
    auto claimed = TryToClaim(path, job, resume);
    if (absl::IsCancelled(claimed.status())) return claimed;
    return AsBadInput(std::move(claimed));
  }
  const auto numbered = [&](int number) {
    return absl::StrCat("runs/", FolderName(job.name()),
                        number == 1 ? "" : absl::StrCat("-", number));
  };
  for (int number = 1;; ++number) {
    if (resume) {
      GM_ASSIGN_OR_RETURN(const bool has_later, LocalFileSystem().Exists(numbered(number + 1)));
      if (has_later) continue;
    }
    auto claimed = TryToClaim(numbered(number), job, resume);
    if (resume || !absl::IsAlreadyExists(claimed.status())) return claimed;
  }
}

absl::StatusOr<std::unique_ptr<RunDirectory>> RunDirectory::TryToClaim(const std::string& path,
                                                                       const v1::JobSpec& job,
                                                                       bool resume) {
  FileSystem& files = AnyFileSystem();
  GM_ASSIGN_OR_RETURN(const bool exists, files.Exists(path));
  if (IsUrl(path) && exists && files.Open(path).ok()) {
    return BadInput(path, " is an object, not a folder; choose another --out");
  }
  GM_RETURN_IF_ERROR(files.MakeDirectories(path));
  // A refusal comes before the lock, because on a file system without locks, taking one stops the
  // run that held it.
  GM_RETURN_IF_ERROR(CheckContents(files, path, job, resume).status());
  std::string owner = RandomHex(16);
  GM_ASSIGN_OR_RETURN(std::unique_ptr<FileLock> lock, LockFolder(files, path, owner, resume));
  GM_ASSIGN_OR_RETURN(const bool has_earlier_run, CheckContents(files, path, job, resume));
  std::unique_ptr<RunDirectory> directory(
      new RunDirectory(path, std::move(lock), std::move(owner), /*is_new=*/!exists));
  if (has_earlier_run) directory->Keep();
  return directory;
}

RunDirectory::RunDirectory(std::string path, std::unique_ptr<FileLock> lock, std::string owner,
                           bool is_new)
    : path_(std::move(path)),
      lock_(std::move(lock)),
      owner_(std::move(owner)),
      is_new_(is_new),
      files_(GuardMounts(AnyFileSystem(), {{PathOf(job_files::kRunLock), owner_}})),
      watcher_([this] { WatchLock(); }) {}

RunDirectory::~RunDirectory() {
  is_closing_.Notify();
  watcher_.join();
  if (keep_ || !Health().ok() || files_->Exists(PathOf(job_files::kMetrics)).value_or(true)) return;
  for (const std::string_view name : kLogs) files_->RemoveAll(PathOf(name)).IgnoreError();
  lock_.reset();
  if (is_new_ && !IsUrl(path_)) rmdir(path_.c_str());
}

absl::Status RunDirectory::Health() const {
  const absl::MutexLock lock(mutex_);
  return health_;
}

std::string RunDirectory::PathOf(std::string_view name) const {
  return JoinPath(AbsolutePath(path_), name);
}

void RunDirectory::WatchLock() {
  const std::string file = PathOf(job_files::kRunLock);
  while (!is_closing_.WaitForNotificationWithTimeout(kBetweenLockChecks)) {
    const absl::StatusOr<std::string> owner = ReadFile(AnyFileSystem(), file, /*limit=*/100);
    absl::Status health;
    // A bucket cannot be unmounted, so there only another run removes the lock.
    if (!owner.ok() && !(IsUrl(file) && absl::IsNotFound(owner.status()))) {
      health = OutageError(
          absl::StrCat("the storage at ", path_, " is not available: ", owner.status().message()));
    } else if (owner.value_or("") != owner_) {
      health = absl::AbortedError("another run has taken over " + path_ + ", so this one stops");
    }
    const absl::MutexLock lock(mutex_);
    health_ = std::move(health);
  }
}

}  // namespace gradmesh::cli
