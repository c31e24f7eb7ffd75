#ifndef GRADMESH_COORDINATOR_PERSISTENCE_STORE_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_STORE_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "coordinator/effects.h"

struct sqlite3;

namespace gradmesh::coordinator {

// The coordinator's SQLite database, which has the record of every job and the names of drained
// workers. The file stays locked while it is open, so that two coordinators cannot share it.
//
// Thread-safe. Every method waits for the disk and for other callers, so never call one under the
// Engine's lock. A failure of the disk is UNAVAILABLE.
class Store {
 public:
  // Creates the database if need be, and upgrades one of an earlier release.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::string& path);

  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store();

  absl::StatusOr<std::vector<v1::JobRecord>> Load();
  // Stores all of the jobs or none. They are durable when it returns.
  absl::Status Save(const std::vector<JobSnapshot>& jobs);
  absl::Status Remove(int64_t id);
  // Returns the highest id that a job has ever had.
  absl::StatusOr<int64_t> LastId();

  absl::StatusOr<std::vector<std::string>> DrainedWorkers();
  absl::Status SetDrained(const std::string& worker_name, bool is_drained);

 private:
  explicit Store(std::string path) : path_(std::move(path)) {}

  absl::Status Migrate();
  absl::Status Insert(const v1::JobRecord& record);
  absl::Status Execute(const std::string& sql);
  absl::Status Check(int code) const;

  const std::string path_;
  // Each public method holds this, so that transactions do not mix.
  absl::Mutex mutex_;
  sqlite3* database_ = nullptr;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_STORE_H_
