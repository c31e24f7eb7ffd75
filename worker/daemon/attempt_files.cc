#include "worker/daemon/attempt_files.h"

#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "absl/debugging/leak_check.h"
#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/handover.h"
#include "common/job/job_file_system.h"
#include "common/storage/mount_guard.h"
#include "common/system/process/host.h"
#include "common/system/process/local_folders.h"

namespace gradmesh::worker {
namespace {

constexpr absl::Duration kUploadRetry = absl::Seconds(5);
// A handover waits for its storage at most this long, and less if the worker exits first.
constexpr absl::Duration kLongestHandover = absl::Minutes(1);
constexpr absl::Duration kHandoverRetry = absl::Milliseconds(500);

// Returns the places for the default cache, the best first. Unlike /tmp, each is on a disk, and
// outlasts a reboot.
std::vector<std::string> DefaultCacheFolders() {
  std::vector<std::string> folders;
  for (const auto& [variable, below] : {std::pair{"CACHE_DIRECTORY", "/worker"},
                                        {"XDG_CACHE_HOME", "/gradmesh/worker"},
                                        {"HOME", "/.cache/gradmesh/worker"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value == '/') folders.push_back(absl::StrCat(value, below));
  }
  folders.push_back(absl::StrCat("/var/tmp/gradmesh-worker-", geteuid()));
  return folders;
}

bool ReadsPreparedDataByUrl(const v1::Task& task) {
  return IsUrl(task.prepare().cache_directory()) || IsUrl(task.train().data().directory());
}

}  // namespace

AttemptFiles::AttemptFiles(const std::string& scratch_directory, LocalCache cache)
    : scratch_directory_(scratch_directory),
      cache_(std::move(cache)),
      logs_(absl::IgnoreLeak(new LogSpool(AnyFileSystem(), JoinPath(scratch_directory, "logs"),
                                          absl::InfiniteDuration()))) {}

void AttemptFiles::Prepare(v1::Task& task) const {
  task.set_log_directory(logs_->LocalPathOf(task.directory()));
  if (IsUrl(task.directory())) {
    // Another worker may start this one's ranks, so the folder cannot wait for a launch.
    const absl::Status made = LocalFileSystem().MakeDirectories(task.log_directory());
    LOG_IF(WARNING, !made.ok()) << "ranks will have no logs: " << Printable(made.message());
  }
  // Each host has its own folder, because a home on NFS would give all of them the same files.
  task.set_local_cache(ReadsPreparedDataByUrl(task) ? JoinPath(MakeCacheFolder(), HostName())
                                                    : JoinPath(scratch_directory_, "cache"));
  task.set_local_cache_limit(cache_.limit);
}

AttemptFiles::IsDone AttemptFiles::HandOver(const v1::Task& task, int first_rank,
                                            v1::AttemptReport report) {
  return InBackground([markers = MarkersOf(task.access()), directory = task.directory(), first_rank,
                       report = std::move(report)] {
    const auto files = GuardMounts(AnyFileSystem(), markers);
    const absl::Time deadline = absl::Now() + kLongestHandover;
    for (bool is_first = true;; is_first = false) {
      const absl::Status status = checkpoint::WriteHandover(*files, directory, first_rank, report);
      LOG_IF(WARNING, is_first && !status.ok())
          << "cannot leave the checkpoint for the coordinator to commit"
          << (IsOutage(status) ? ", and will keep trying: " : ": ") << Printable(status.message());
      if (!IsOutage(status) || absl::Now() > deadline) return;
      absl::SleepFor(kHandoverRetry);
    }
  });
}

AttemptFiles::IsDone AttemptFiles::UploadLogs(const v1::Task& task) const {
  if (!IsUrl(task.directory())) return std::make_shared<std::atomic<bool>>(true);
  return InBackground([logs = logs_, directory = task.directory()] {
    logs->SyncDirectory(directory).IgnoreError();  // RetireLogs tries again.
  });
}

AttemptFiles::IsDone AttemptFiles::RetireLogs(const v1::Task& task) const {
  if (!IsUrl(task.directory())) return std::make_shared<std::atomic<bool>>(true);
  return InBackground([logs = logs_, directory = task.directory()] {
    absl::Status status;
    while (IsOutage(status = logs->SyncDirectory(directory))) absl::SleepFor(kUploadRetry);
    // After any other error the copies stay, and the LogSpool keeps trying.
    if (status.ok()) status = logs->DropCopies(directory);
    LOG_IF(WARNING, !status.ok()) << "cannot move the logs to " << directory << ": "
                                  << Printable(status.message());
  });
}

AttemptFiles::IsDone AttemptFiles::InBackground(std::function<void()> work) {
  const auto is_done = std::make_shared<std::atomic<bool>>(false);
  std::thread([is_done, work = std::move(work)] {
    work();
    *is_done = true;
  }).detach();
  return is_done;
}

std::string AttemptFiles::MakeCacheFolder() const {
  if (!cache_.folder.empty()) {
    // A folder that the administrator has made keeps its permissions. The job reports one that
    // cannot be made.
    if (access(cache_.folder.c_str(), F_OK) != 0) MakePrivateDirectory(cache_.folder).IgnoreError();
    return cache_.folder;
  }
  for (const std::string& folder : DefaultCacheFolders()) {
    if (MakePrivateDirectory(folder).ok()) return folder;
  }
  return JoinPath(scratch_directory_, "cache");
}

}  // namespace gradmesh::worker
