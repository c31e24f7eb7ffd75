#ifndef GRADMESH_WORKER_DAEMON_ATTEMPT_FILES_H_
#define GRADMESH_WORKER_DAEMON_ATTEMPT_FILES_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "common/storage/log_spool.h"
#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::worker {

// The worker's own cache of prepared data from an object store.
struct LocalCache {
  // An empty folder stands for the default, which only this user can enter.
  std::string folder;
  int64_t limit = 50'000'000'000;
};

// Looks after the files that the worker itself keeps or writes for attempts: their logs, their
// handovers and the local cache. Every write to the storage has a thread of its own, so storage
// that hangs delays neither a heartbeat nor another job. Thread-safe.
class AttemptFiles {
 public:
  // This becomes true when a write has ended, with or without an error.
  using IsDone = std::shared_ptr<const std::atomic<bool>>;

  AttemptFiles(const std::string& scratch_directory, LocalCache cache);

  // Fills in the task's folders on this host, and makes those that an object store calls for.
  void Prepare(v1::Task& task) const;

  // Writes a handover (common/checkpoint/handover.h). It outlasts a short outage.
  static IsDone HandOver(const v1::Task& task, int first_rank, v1::AttemptReport report);
  // Uploads what the attempt has logged so far. That also happens unasked, every few seconds.
  IsDone UploadLogs(const v1::Task& task) const;
  // Uploads the logs of an attempt that has no process left, and removes their local copies. It
  // outlasts an outage.
  IsDone RetireLogs(const v1::Task& task) const;

 private:
  static IsDone InBackground(std::function<void()> work);
  std::string MakeCacheFolder() const;

  const std::string scratch_directory_;
  const LocalCache cache_;
  // This is never destroyed, because an upload that hangs must not keep the worker from exiting.
  LogSpool* const logs_;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_ATTEMPT_FILES_H_
