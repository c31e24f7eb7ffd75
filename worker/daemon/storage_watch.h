#ifndef GRADMESH_WORKER_DAEMON_STORAGE_WATCH_H_
#define GRADMESH_WORKER_DAEMON_STORAGE_WATCH_H_

#include <memory>
#include <string>

#include "absl/time/time.h"
#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::worker {

// Checks every few seconds that this host sees the coordinator's storage, and can write to it. The
// checks have a thread of their own, so no method waits for storage that hangs. Thread-safe.
class StorageWatch {
 public:
  StorageWatch();
  StorageWatch(const StorageWatch&) = delete;
  StorageWatch& operator=(const StorageWatch&) = delete;
  ~StorageWatch();

  // Watches the folder `path`, whose storage.id must contain `id`. If either is new, this waits up
  // to `timeout` for the first check.
  void Watch(const std::string& path, const std::string& id, absl::Duration timeout);

  // Returns the result of the latest check; its path is empty before there is one. Once the id has
  // been found, it stays in `token` even while `error` is set.
  v1::WorkerInfo::Storage Seen() const;

 private:
  struct State;

  static void KeepChecking(const std::shared_ptr<State>& state);

  // The thread shares this, because it may hang beyond this object's end.
  const std::shared_ptr<State> state_;
};

}  // namespace gradmesh::worker

#endif  // GRADMESH_WORKER_DAEMON_STORAGE_WATCH_H_
