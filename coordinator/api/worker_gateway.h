#ifndef GRADMESH_COORDINATOR_API_WORKER_GATEWAY_H_
#define GRADMESH_COORDINATOR_API_WORKER_GATEWAY_H_

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "coordinator/engine.h"
#include "coordinator/task_pool.h"

namespace gradmesh::coordinator {

// The coordinator's end of the protocol with workers. It takes their reports, and sends each worker
// its assignments whenever they have changed and are stored. No method touches a file. Thread-safe.
class WorkerGateway {
 public:
  // A worker proves that it sees the folder `storage` by reading `storage_token` there. Until then
  // it is listed with the reason, but gets no assignments, and its attempts are ignored.
  WorkerGateway(Engine& engine, std::string storage, std::string storage_token)
      : engine_(engine), storage_(std::move(storage)), storage_token_(std::move(storage_token)) {}

  // Returns FAILED_PRECONDITION if the worker may not join. Records are stored in the background,
  // so they are acknowledged by the receipt of a later report.
  absl::StatusOr<v1::ReportReceipt> Report(v1::WorkerReport report);
  // Notes that the worker's connection has closed.
  void NoteHangUp(const std::string& worker_id);
  // Calls `answer` once, from any thread: with assignments of another revision, or after some
  // seconds with only the known revision. No thread waits meanwhile, since there may be thousands
  // of workers.
  void AwaitAssignments(const v1::AwaitAssignmentsRequest& request,
                        std::function<void(v1::AssignmentSet)> answer);
  // Calls `answer` once, from another thread, with what Assignments::FindTask finds.
  void GetTask(const v1::AttemptId& attempt, std::function<void(absl::StatusOr<v1::Task>)> answer);
  // Answers the calls of AwaitAssignments that can be answered. Call it after each tick of the
  // Engine.
  void SendAssignments();

 private:
  struct Waiter {
    uint64_t known_revision;
    absl::Time deadline;
    std::function<void(v1::AssignmentSet)> answer;
  };

  // Answers the waiter if its assignments have changed or `must` is set. Returns whether it has.
  bool Answer(const StateMachine& machine, const std::string& worker_id, Waiter& waiter, bool must);

  Engine& engine_;
  const std::string storage_;
  const std::string storage_token_;
  // This lock is taken before the Engine's.
  absl::Mutex mutex_;
  std::map<std::string, Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
  TaskPool senders_{"assignments", 1};
  // Tasks may hold large Programs, which these threads copy and send.
  TaskPool task_senders_{"tasks", 4};
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_API_WORKER_GATEWAY_H_
