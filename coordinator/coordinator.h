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

  absl::StatusOr<v1::Job> Submit(const v1::SubmitJobRequest& request);
  // Makes one of the state machine's requests, and returns the job as it is then.
  absl::StatusOr<v1::Job> Change(
      int64_t id, absl::FunctionRef<absl::Status(StateMachine&, absl::Time)> request);
  // Returns the job when it has ended, or as it is after the timeout.
  absl::StatusOr<v1::Job> AwaitEnd(int64_t id, absl::Duration timeout);
  absl::StatusOr<std::string> ReadLog(const v1::ReadLogRequest& request);
  absl::StatusOr<v1::ReadJobFileResponse> ReadJobFile(const v1::ReadJobFileRequest& request);

  absl::StatusOr<v1::ReportReceipt> Report(v1::WorkerReport report);
  void NoteHangUp(const std::string& worker_id);
  // Returns orders of another revision, or only the known revision after the timeout.
  v1::Orders AwaitOrders(const v1::AwaitOrdersRequest& request, absl::Duration timeout);

  void Tick();
  // Ends all waits, now and from now on.
  void Stop();

  void Inspect(absl::FunctionRef<void(const StateMachine&)> read) const;

 private:
  Coordinator(FileSystem& files, Options options, std::string token, std::unique_ptr<Store> store);

  // Every event gets its time from here.
  absl::Time Now() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  JobFolder& FolderOf(int64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckWorker(const v1::WorkerInfo& worker) const;
  // Returns whether they are stored. If not, it takes out of the report all that must come later.
  bool StoreRecords(v1::AttemptReport& report) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Advances the machine and carries out effects, until there are none.
  void Settle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CarryOut(const Effects& effects) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SaveChanges() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  FileSystem& files_;
  const Options options_;
  const std::string storage_token_;

  mutable absl::Mutex mutex_;
  absl::CondVar changed_;
  const std::unique_ptr<Store> store_ ABSL_PT_GUARDED_BY(mutex_);
  StateMachine machine_ ABSL_GUARDED_BY(mutex_);
  std::map<int64_t, JobFolder> folders_ ABSL_GUARDED_BY(mutex_);
  // While there are any, workers get no new orders, or a restart might start a job twice.
  std::set<int64_t> unsaved_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_event_ ABSL_GUARDED_BY(mutex_) = absl::Now();
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_COORDINATOR_H_
