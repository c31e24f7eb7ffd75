#ifndef GRADMESH_COORDINATOR_STORE_H_
#define GRADMESH_COORDINATOR_STORE_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/cluster.pb.h"

struct sqlite3;

namespace gradmesh::coordinator {

// The coordinator's SQLite database. It stays locked while it is open, so that two coordinators
// cannot share one.
class Store {
 public:
  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::string& path);

  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store();

  absl::StatusOr<std::vector<v1::JobRecord>> Load();
  // All or none, and durable on return.
  absl::Status Save(const std::vector<const v1::JobRecord*>& records);
  absl::Status Remove(int64_t id);
  // The highest id that a job has ever had.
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
  sqlite3* database_ = nullptr;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_STORE_H_
