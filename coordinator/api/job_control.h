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
  // Returns the job once the change is stored. Returns ABORTED if the database gives errors or
  // stays silent for 20 seconds. The change then holds in memory, and is stored later.
  absl::StatusOr<v1::Job> Change(const v1::Account& caller, int64_t id,
                                 absl::FunctionRef<absl::Status(StateMachine&)> request);
  // Works like Change, but waits only kStoragePatience for a silent database. The job that it then
  // returns has the warning kNotStoredYet.
  absl::StatusOr<v1::Job> Cancel(const v1::Account& caller, int64_t id);
  // Takes effect only once it is stored, so it waits for the database.
  absl::Status Drain(const v1::DrainWorkerRequest& request);

 private:
  enum class IfSlow { kKeepWaiting, kAnswerWithWarning };

  absl::StatusOr<v1::Job> ChangeAndStore(const v1::Account& caller, int64_t id, IfSlow if_slow,
                                         absl::FunctionRef<absl::Status(StateMachine&)> request);

  Engine& engine_;
  Store& store_;
  // Makes the database and the StateMachine see drains in the same order.
  absl::Mutex drain_mutex_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_API_JOB_CONTROL_H_
