#ifndef GRADMESH_WORKER_LEASE_TASK_RUNNER_H_
#define GRADMESH_WORKER_LEASE_TASK_RUNNER_H_

#include <cstdint>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/status/status.h"
#include "common/base/status.h"
#include "common/storage/file_system.h"
#include "worker/lease/lease.h"

// What the programs that a worker starts for a task share.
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
  // `files` is the job's view of them.
  absl::Status (*work)(Lease& lease, FileSystem& files, v1::Outcome& outcome);
  absl::Status (*explain_exception)() = ExplainException;
};

// Takes a lease, does its task with all output in the task's log, and tells the worker the outcome.
// Once the task has failed, the process ends. So an error means that there was no lease.
absl::Status RunLeasedTask(const TaskFlags& flags, const TaskHandler& handler);

}  // namespace gradmesh

#endif  // GRADMESH_WORKER_LEASE_TASK_RUNNER_H_
