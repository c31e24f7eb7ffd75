#ifndef GRADMESH_COORDINATOR_EFFECT_EXECUTOR_H_
#define GRADMESH_COORDINATOR_EFFECT_EXECUTOR_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <stop_token>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/notification.h"
#include "coordinator/persistence/job_folder.h"
#include "coordinator/persistence/store.h"
#include "coordinator/state_machine.h"
#include "coordinator/task_pool.h"

namespace gradmesh::coordinator {

// Carries out the StateMachine's Effects in the background, and feeds their results back to it.
//
// The database, the log, the jobs' folders and the planner each have threads of their own. The last
// two have one queue for each job, so a hung folder or a long plan delays only that job's own work.
class EffectExecutor {
 public:
  // Calls its argument with the StateMachine, under the owner's lock.
  using Deliver = std::function<void(absl::FunctionRef<void(StateMachine&)>)>;

  EffectExecutor(FileSystem& files, Store& store, Deliver deliver);

  // Queues the work, with copies of what it needs from `machine`, and returns at once. The owner
  // must hold its lock for this method and the next.
  void Start(Effects effects, const StateMachine& machine, absl::Time now);
  // Stops all planning, also any that is asked for later. It is then never answered. Work that
  // waits for its storage is left to the next coordinator.
  void Stop();
  // Waits until no work is left. The caller must not hold the owner's lock.
  void AwaitIdle();

 private:
  void StartSave(const std::set<int64_t>& ids, const JobTable& jobs);
  void StartLogging(std::vector<Effects::Event> events, const JobTable& jobs, absl::Time now);
  void StartFolderWork(Effects& effects, const JobTable& jobs);
  void StartPlanning(const Effects& effects, const JobTable& jobs);
  // Repeats `work` while it gives an outage, until Stop is called.
  absl::Status OutlastOutage(int64_t job, absl::FunctionRef<absl::Status()> work);
  void AddToFolder(const v1::Job& job, std::function<void(JobFolder&)> work);
  void AddToPlanner(int64_t job, std::function<void(const std::stop_token&)> work);
  void Add(TaskPool& pool, int64_t key, std::function<void()> task);

  FileSystem& files_;
  Store& store_;
  const Deliver deliver_;

  // The owner's lock guards these two. A JobFolder itself is used only in its job's queue.
  std::map<int64_t, std::shared_ptr<JobFolder>> folders_;
  std::map<int64_t, std::stop_source> planning_;
  absl::Notification is_stopping_;

  absl::Mutex mutex_;
  int64_t unfinished_ ABSL_GUARDED_BY(mutex_) = 0;

  TaskPool log_thread_;
  TaskPool database_thread_;
  TaskPool folder_threads_;
  TaskPool planning_threads_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_EFFECT_EXECUTOR_H_
