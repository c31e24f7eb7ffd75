#ifndef GRADMESH_COORDINATOR_PERSISTENCE_STORE_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_STORE_H_

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "coordinator/effects.h"
#include "coordinator/persistence/disk_reserve.h"
#include "coordinator/persistence/record_copier.h"

struct sqlite3;

namespace gradmesh::coordinator {

// The coordinator's SQLite database, which has the record of every job and the ClusterState. The
// file stays locked while it is open, so that two coordinators cannot share it.
//
// Call Read, then Start, and then any other method. Those others are thread-safe. They wait for the
// disk and for other callers, so never call one under the Engine's lock. A full disk is
// RESOURCE_EXHAUSTED, and any other failure of the disk is UNAVAILABLE.
class Store {
 public:
  struct Contents {
    // The version of the file's format; 0 if there is no database.
    int version = 0;
    // Before version 3, the state has no storage id and no revision.
    ClusterState cluster;
    std::map<int64_t, v1::JobRecord> records;
    // The ended jobs whose folders may lack their last files.
    std::set<int64_t> unfinalized;
    // What is wrong with the file, if anything. The other members then have what could be read.
    std::string damage;
  };

  // With a `reserve_path`, the store keeps a DiskReserve there.
  explicit Store(std::string path, std::string reserve_path = "")
      : path_(std::move(path)), reserve_path_(std::move(reserve_path)) {}
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store();

  // Reads and checks the whole database, and changes no file.
  absl::StatusOr<Contents> Read();
  // Creates the database or upgrades that of an earlier release, in one transaction that also
  // stores the records `changed`. A current database with no changes needs no free space.
  absl::Status Start(Contents& contents, const std::set<int64_t>& changed);
  // Returns whether Start has failed for lack of space or quota.
  bool found_disk_full() const { return is_full_; }
  // Passes every later change on to `copier`. Call this before any other thread uses the store.
  void CopyWith(std::unique_ptr<RecordCopier> copier) { copier_ = std::move(copier); }

  // Stores all of the jobs or none. They are durable when it returns. On a full disk, jobs that
  // have ended may use half of the reserve, since a job must end before it can be deleted.
  absl::Status Save(std::vector<JobSnapshot> jobs);
  // Forgets a job that is stored as deleted.
  absl::Status Remove(int64_t id);
  absl::Status SetDrained(const std::string& worker_name, bool is_drained);
  // Notes that an ended job has its last files. The note is stored with the next change, so this
  // method waits for no disk.
  void NoteFinalized(int64_t id);
  // Waits until the storage has its copy of all changes so far; see RecordCopier::Await.
  absl::Status AwaitCopy(absl::Time deadline);

  // Runs `work`, which is about to free space. Meanwhile any change may use the whole reserve.
  absl::Status WhileFreeingSpace(absl::FunctionRef<absl::Status()> work);
  void RefillReserve();

  // Returns a consistent copy of the database, as the bytes of an SQLite file.
  absl::StatusOr<std::shared_ptr<const std::string_view>> Serialize();

 private:
  absl::Status Connect();
  absl::Status ReadInto(Contents& contents);
  absl::Status ReadJobs(Contents& contents, int64_t& checksum_sum);
  // Runs `change` in a transaction, which also stores the state that `change` leaves. While the
  // disk is full it tries again, until only the fraction `kept` of the reserve is left.
  absl::Status Transact(double kept, absl::FunctionRef<absl::Status(ClusterState&)> change);
  absl::Status TryTransaction(absl::FunctionRef<absl::Status(ClusterState&)> change);
  absl::Status Insert(const v1::JobRecord& record);
  absl::Status Delete(int64_t id);
  absl::Status WriteDrained(const std::set<std::string>& names);
  absl::Status Execute(const std::string& sql);
  absl::Status Check(int code);

  const std::string path_;
  const std::string reserve_path_;
  // Each method that uses the members below holds this, so that transactions do not mix.
  absl::Mutex mutex_;
  sqlite3* database_ = nullptr;
  ClusterState cluster_;
  std::optional<DiskReserve> reserve_;
  // The transaction that is being tried has found the disk full.
  bool is_full_ = false;
  std::atomic<int> freeing_calls_ = 0;
  std::unique_ptr<RecordCopier> copier_;

  absl::Mutex notes_mutex_;
  std::set<int64_t> finalized_ ABSL_GUARDED_BY(notes_mutex_);
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_STORE_H_
