#ifndef GRADMESH_COORDINATOR_COORDINATOR_H_
#define GRADMESH_COORDINATOR_COORDINATOR_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "coordinator/job_folder.h"
#include "coordinator/permissions.h"
#include "coordinator/state_machine.h"
#include "coordinator/store.h"
#include "coordinator/uploads.h"

namespace gradmesh::coordinator {

// Gives the state machine a clock, a lock, a database and files, and carries out its effects. What
// clients ask for is in coordinator_requests.cc and coordinator_submit.cc. Thread-safe.
class Coordinator {
 public:
  struct Options {
    std::string storage;
    std::string database;
    std::string cache;
    int64_t cache_limit = 50'000'000'000;
    // If set, the folder of every job, in place of STORAGE/jobs/ID.
    std::string job_directory;
    StateMachine::Options rules;
    FileRules files;
    // For each account: its jobs that have not ended, and the bytes of its uploads.
    int queue_limit = 20'000;
    int64_t upload_limit = 100'000'000'000;
    // From the end of a job until it is deleted.
    absl::Duration retention = absl::InfiniteDuration();
  };

  static absl::StatusOr<std::unique_ptr<Coordinator>> Open(FileSystem& files, Options options);

  // Those with a `caller` check what that account may do to the job.
  v1::ClusterInfo InfoFor(const v1::Account& caller) const;
  Uploads& uploads() { return *uploads_; }
  absl::StatusOr<v1::Job> Submit(const v1::Account& caller, const v1::SubmitJobRequest& request);
  // Makes one of the state machine's requests, and returns the job as it is then.
  absl::StatusOr<v1::Job> Change(
      const v1::Account& caller, int64_t id,
      absl::FunctionRef<absl::Status(StateMachine&, absl::Time)> request);
  // Returns the job when it has ended, or as it is after the timeout.
  absl::StatusOr<v1::Job> AwaitEnd(const v1::Account& caller, int64_t id,
                                   absl::Duration timeout = {});
  absl::StatusOr<v1::ReadLogResponse> ReadLog(const v1::Account& caller,
                                              const v1::ReadLogRequest& request);
  absl::StatusOr<v1::ReadJobFileResponse> ReadJobFile(const v1::Account& caller,
                                                      const v1::ReadJobFileRequest& request);
  absl::Status Delete(const v1::Account& caller, int64_t id);
  absl::Status Drain(const v1::DrainWorkerRequest& request);
  void SetEntitlement(const v1::Account& account);

  absl::StatusOr<v1::ReportReceipt> Report(v1::WorkerReport report);
  void NoteHangUp(const std::string& worker_id);
  // Calls `answer` once, from any thread: with orders of another revision, or after some seconds
  // with only the known revision. No thread waits for it, since there may be thousands.
  void AwaitOrders(const v1::AwaitOrdersRequest& request, std::function<void(v1::Orders)> answer);

  // Acts on all that has happened, once that is due or the timeout is over. Reports and submissions
  // leave it to this, so that many of them cost no more than one. Returns how long it has worked.
  absl::Duration Tick(absl::Duration timeout = {});
  // Deletes the jobs and the uploads whose time is over. It may take long.
  void Sweep();
  // Ends all waits, now and from now on.
  void Stop();

  void Inspect(absl::FunctionRef<void(const StateMachine&)> read) const;

 private:
  struct Waiter {
    uint64_t known_revision;
    absl::Time deadline;
    std::function<void(v1::Orders)> answer;
  };
  // To be called without the lock.
  using Answers = std::vector<std::function<void()>>;

  Coordinator(FileSystem& files, Options options, std::string token, std::unique_ptr<Store> store,
              std::unique_ptr<Uploads> uploads);

  // Every event gets its time from here.
  absl::Time Now() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  JobFolder& FolderOf(int64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string DirectoryOf(int64_t id) const;
  absl::StatusOr<const v1::JobRecord*> FindReadable(const v1::Account& caller, int64_t id) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  absl::StatusOr<v1::JobRecord> NewRecord(const v1::Account& caller,
                                          const v1::SubmitJobRequest& request) const;
  absl::Status CheckQueueLimit(const v1::Account& caller) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::Status Continue(const v1::Account& caller, v1::JobRecord& record) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::Status GrantPaths(const v1::Account& caller, v1::JobRecord& record) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void Admit(v1::JobRecord record) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // From then on the job is gone, and only its files are left for RemoveFiles.
  absl::Status MarkDeleted(int64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status RemoveFiles(int64_t id);

  absl::Status CheckWorker(const v1::WorkerInfo& worker) const;
  // Returns whether they are stored. If not, it takes out of the report all that must come later.
  bool StoreRecords(v1::AttemptReport& report) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns whether the waiter has its answer.
  bool Answer(const std::string& worker_id, Waiter& waiter, bool must, Answers& answers) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Advances the machine and carries out effects, until there are none.
  void Settle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CarryOut(const Effects& effects) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SaveChanges() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  FileSystem& files_;
  const Options options_;
  const std::string storage_token_;
  const std::unique_ptr<Uploads> uploads_;

  mutable absl::Mutex mutex_;
  absl::CondVar changed_;
  const std::unique_ptr<Store> store_ ABSL_PT_GUARDED_BY(mutex_);
  StateMachine machine_ ABSL_GUARDED_BY(mutex_);
  int64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<int64_t, JobFolder> folders_ ABSL_GUARDED_BY(mutex_);
  // By owner: the jobs that have not ended, and jobs by their request id.
  std::map<std::string, std::set<int64_t>> unended_ ABSL_GUARDED_BY(mutex_);
  std::map<std::pair<std::string, std::string>, int64_t> requested_ ABSL_GUARDED_BY(mutex_);
  // The folders of deleted jobs that are still to be removed.
  std::map<int64_t, std::string> deleted_ ABSL_GUARDED_BY(mutex_);
  // While there are any, workers get no new orders, or a restart might start a job twice.
  std::set<int64_t> unsaved_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Waiter> waiters_ ABSL_GUARDED_BY(mutex_);
  // Orders may have changed since the last tick.
  bool has_news_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time last_event_ ABSL_GUARDED_BY(mutex_) = absl::Now();
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_COORDINATOR_H_
