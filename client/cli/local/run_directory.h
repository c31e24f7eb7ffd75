#ifndef GRADMESH_CLIENT_CLI_LOCAL_RUN_DIRECTORY_H_
#define GRADMESH_CLIENT_CLI_LOCAL_RUN_DIRECTORY_H_

#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh::cli {

// The output folder of one `gradmesh run`, on a disk or in a bucket. It is locked against the runs
// of all hosts while this object lives.
class RunDirectory {
 public:
  // Creates and locks the folder `path`, or if that is empty, a new one under runs/. A folder that
  // holds an earlier run is refused unless `resume` is set, which makes the job's last folder under
  // runs/ the default. A folder in which the job would overwrite or remove another program's files
  // is always refused.
  static absl::StatusOr<std::unique_ptr<RunDirectory>> Claim(const std::string& path,
                                                             const v1::JobSpec& job, bool resume);

  RunDirectory(const RunDirectory&) = delete;
  RunDirectory& operator=(const RunDirectory&) = delete;
  // Removes the logs of a run that never took a step, so that the same command works once the user
  // has fixed the job.
  ~RunDirectory();

  const std::string& path() const { return path_; }
  // Keeps the logs even if no step was taken, as when an error message refers to them.
  void Keep() { keep_ = true; }

  // Returns the result of the latest look at the lock's file, without waiting for the storage: an
  // outage while the folder is away, and ABORTED once another run has taken it over. Any thread may
  // call this.
  absl::Status Health() const;

 private:
  RunDirectory(std::string path, std::unique_ptr<FileLock> lock, std::string owner, bool is_new);

  static absl::StatusOr<std::unique_ptr<RunDirectory>> TryToClaim(const std::string& path,
                                                                  const v1::JobSpec& job,
                                                                  bool resume);
  std::string PathOf(std::string_view name) const;
  void WatchLock();

  const std::string path_;
  std::unique_ptr<FileLock> lock_;
  const std::string owner_;
  const bool is_new_;
  // This reaches the folder only while its lock's file names `owner_`.
  const std::unique_ptr<FileSystem> files_;
  bool keep_ = false;
  mutable absl::Mutex mutex_;
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
  absl::Notification is_closing_;
  std::thread watcher_;
};

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_LOCAL_RUN_DIRECTORY_H_
