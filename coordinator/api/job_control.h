#ifndef GRADMESH_COORDINATOR_API_JOB_CONTROL_H_
#define GRADMESH_COORDINATOR_API_JOB_CONTROL_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "coordinator/engine.h"

namespace gradmesh::coordinator {

// Carries out the requests that change a job or drain a worker. Thread-safe.
class JobControl {
 public:
  JobControl(Engine& engine, Store& store) : engine_(engine), store_(store) {}

  // Makes one of the StateMachine's requests, such as Cancel, if the caller may change the job.
  // Returns the job once the change is stored. If the database takes longer than kStoragePatience,
  // the change holds in memory, and the job that is returned has a warning that says so.
  absl::StatusOr<v1::Job> Change(const v1::Account& caller, int64_t id,
                                 absl::FunctionRef<absl::Status(StateMachine&)> request);
  // Takes effect only once it is stored, so it waits for the database.
  absl::Status Drain(const v1::DrainWorkerRequest& request);

 private:
  Engine& engine_;
  Store& store_;
  // Makes the database and the StateMachine see drains in the same order.
  absl::Mutex drain_mutex_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_API_JOB_CONTROL_H_
