#ifndef GRADMESH_COORDINATOR_API_JOB_DELETER_H_
#define GRADMESH_COORDINATOR_API_JOB_DELETER_H_

#include <cstdint>
#include <map>
#include <string>

#include "coordinator/engine.h"
#include "coordinator/options.h"
#include "coordinator/persistence/uploads.h"

namespace gradmesh::coordinator {

// Deletes jobs that have ended, on request or when their retention is over. A job is first marked
// as deleted in the database, so that the removal of its files can be finished after a crash. The
// work runs on the caller's thread. Thread-safe.
class JobDeleter {
 public:
  JobDeleter(const Options& options, Engine& engine, FileSystem& files, Store& store,
             Uploads& uploads)
      : options_(options), engine_(engine), files_(files), store_(store), uploads_(uploads) {}

  // Takes a job that the database has marked as deleted, whose files may be left.
  void AddDeleted(const v1::Job& job);
  absl::Status Delete(const v1::Account& caller, int64_t id);
  // Deletes the jobs and the uploads whose time is over, retries removals that have failed, and
  // refills the database's reserve of space.
  void Sweep();

 private:
  // Once this succeeds the job is gone, and only its files are left for RemoveFiles.
  absl::Status MarkDeleted(int64_t id);
  absl::Status RemoveFiles(int64_t id);

  const Options& options_;
  Engine& engine_;
  FileSystem& files_;
  Store& store_;
  Uploads& uploads_;
  absl::Mutex mutex_;
  // The folders that are still to be removed, by job.
  std::map<int64_t, std::string> deleted_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_API_JOB_DELETER_H_
