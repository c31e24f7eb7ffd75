#ifndef GRADMESH_COORDINATOR_COORDINATOR_H_
#define GRADMESH_COORDINATOR_COORDINATOR_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "coordinator/job_folder.h"
#include "coordinator/state_machine.h"
#include "coordinator/store.h"

namespace gradmesh::coordinator {

// Gives the state machine a clock, a lock, a database and files, and carries out its effects.
class Coordinator {
 public:
  struct Options {
    std::string storage;
    std::string database;
    // If set, the folder of every job, in place of STORAGE/jobs/ID.
    std::string job_directory;
    StateMachine::Options rules;
  };

  static absl::StatusOr<std::unique_ptr<Coordinator>> Open(FileSystem& files, Options options);

  absl::StatusOr<v1::Job> Submit(const v1::JobSpec& spec, bool check_only = false);
  absl::StatusOr<v1::Job> Cancel(int64_t id);
  // Returns the job when it has ended, or as it is after the timeout.
  absl::StatusOr<v1::Job> AwaitEnd(int64_t id, absl::Duration timeout);
  absl::StatusOr<std::string> ReadLog(const v1::ReadLogRequest& request);

  v1::ReportReceipt Report(const v1::WorkerReport& report);
  // Returns orders of another revision, or only the known revision after the timeout.
  v1::Orders AwaitOrders(const v1::AwaitOrdersRequest& request, absl::Duration timeout);

  void Tick();
  // Ends all waits, now and from now on.
  void Stop();

  void Inspect(absl::FunctionRef<void(const StateMachine&)> read) const;

 private:
  Coordinator(FileSystem& files, Options options, std::unique_ptr<Store> store);

  JobFolder& FolderOf(int64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StoreRecords(const v1::AttemptReport& report) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Advances the machine and carries out effects, until there are none.
  void Settle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SaveChanges() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  FileSystem& files_;
  const Options options_;

  mutable absl::Mutex mutex_;
  absl::CondVar changed_;
  const std::unique_ptr<Store> store_ ABSL_PT_GUARDED_BY(mutex_);
  StateMachine machine_ ABSL_GUARDED_BY(mutex_);
  std::map<int64_t, JobFolder> folders_ ABSL_GUARDED_BY(mutex_);
  // While there are any, workers get no new orders, or a restart might start a job twice.
  std::set<int64_t> unsaved_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_COORDINATOR_H_
