#ifndef GRADMESH_WORKER_LEASE_TASK_RUNNER_H_
#define GRADMESH_WORKER_LEASE_TASK_RUNNER_H_

#include <cstdint>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/status/status.h"
#include "common/base/status.h"
#include "common/storage/file_system.h"
#include "worker/lease/lease.h"

// The code that gradmesh-rank and gradmesh-prepare share to run a task for a worker.
namespace gradmesh {

struct TaskFlags {
  std::string worker;
  int64_t job = 0;
  int attempt = 0;
  int rank = 0;
};

// Adds the subcommand `run`.
void AddRunCommand(CLI::App& app, TaskFlags& flags);

struct TaskHandler {
  // `work` does the task. `files` gives access only to what the job may use.
  absl::Status (*work)(Lease& lease, FileSystem& files, v1::Outcome& outcome);
  // This turns the exception that is being handled into a status.
  absl::Status (*explain_exception)() = ExplainException;
};

// Acquires a lease, runs its task with all output going to the task's log, and tells the worker the
// outcome. If the task fails, the process exits, so a returned error means that no lease could be
// acquired.
absl::Status RunLeasedTask(const TaskFlags& flags, const TaskHandler& handler);

}  // namespace gradmesh

#endif  // GRADMESH_WORKER_LEASE_TASK_RUNNER_H_
