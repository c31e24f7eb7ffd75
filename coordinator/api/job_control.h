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

  // Makes one of the StateMachine's requests, such as Pause, if the caller may change the job.
  // Returns the job once the change is stored. Returns ABORTED if the database gives an error or
  // stays silent for 20 seconds. The change then holds in memory, and is stored later.
  absl::StatusOr<v1::Job> Change(const v1::Account& caller, int64_t id,
                                 absl::FunctionRef<absl::Status(StateMachine&)> request);
  // Works like Change, but waits only kStoragePatience for a silent database.
  absl::StatusOr<v1::Job> Cancel(const v1::Account& caller, int64_t id);
  // Works like Change, but a request that is not stored grants no access. Success also needs the
  // record's copy in the storage, so that no rebuild brings a revoked access back.
  absl::StatusOr<v1::Job> Share(const v1::Account& caller, const v1::ShareJobRequest& request);
  // Takes effect only once it is stored, so it waits for the database.
  absl::Status Drain(const v1::DrainWorkerRequest& request);

 private:
  // If the change is not stored within `patience`, `give_up` is called, and says what holds.
  absl::StatusOr<v1::Job> ChangeAndStore(
      const v1::Account& caller, int64_t id, absl::Duration patience,
      absl::FunctionRef<absl::Status(StateMachine&)> request,
      absl::FunctionRef<std::string_view(StateMachine&)> give_up);

  Engine& engine_;
  Store& store_;
  // Makes the database and the StateMachine see drains in the same order.
  absl::Mutex drain_mutex_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_API_JOB_CONTROL_H_
