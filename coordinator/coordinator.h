#ifndef GRADMESH_COORDINATOR_COORDINATOR_H_
#define GRADMESH_COORDINATOR_COORDINATOR_H_

#include <memory>
#include <string>

#include "coordinator/api/job_control.h"
#include "coordinator/api/job_deleter.h"
#include "coordinator/api/job_reader.h"
#include "coordinator/api/job_submitter.h"
#include "coordinator/api/worker_gateway.h"
#include "coordinator/engine.h"
#include "coordinator/options.h"
#include "coordinator/startup.h"

namespace gradmesh::coordinator {

// Builds the parts of the coordinator, loads its jobs from the database, and owns them all.
//
//   api/          one class for each kind of request, which grpc_services.cc calls
//   engine.h      the lock and the clock around the StateMachine, which makes every decision
//   startup.h     checks the database against the storage, and opens both
//   jobs/         the StateMachine's part for jobs and their attempts
//   scheduling/   its part for workers, the queue and placement
//   planner/      chooses how a model is spread over ranks
//   persistence/  the database, the jobs' folders and uploads
//   auth/         accounts and permissions
//   monitoring/   the metrics for Prometheus
//
// All parts are thread-safe.
class Coordinator {
 public:
  static absl::StatusOr<std::unique_ptr<Coordinator>> Open(FileSystem& bare, Options options);

  Engine& engine() { return engine_; }
  JobSubmitter& submitter() { return submitter_; }
  JobControl& control() { return control_; }
  const JobReader& reader() const { return reader_; }
  JobDeleter& deleter() { return deleter_; }
  WorkerGateway& gateway() { return gateway_; }
  Uploads& uploads() { return *stored_.uploads; }
  Store& store() { return *stored_.store; }

  v1::ClusterInfo InfoFor(const v1::Account& caller) const;
  // Ticks the Engine, and then sends workers their new assignments. One thread calls this in a
  // loop. Returns how long it has worked.
  absl::Duration Tick(absl::Duration timeout);
  // Stops all planning and ends all waits of clients and workers. The destructor then waits for the
  // remaining work on files and the database.
  void Stop();

 private:
  Coordinator(Persistence stored, Options options, int64_t last_id);

  void Load(Store::Contents contents);

  const Persistence stored_;
  const Options options_;
  Engine engine_;
  JobSubmitter submitter_;
  JobControl control_;
  JobReader reader_;
  JobDeleter deleter_;
  WorkerGateway gateway_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_COORDINATOR_H_
