#ifndef GRADMESH_COORDINATOR_JOBS_ASSIGNMENTS_H_
#define GRADMESH_COORDINATOR_JOBS_ASSIGNMENTS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "coordinator/jobs/job_table.h"

namespace gradmesh::coordinator {

v1::AttemptId LatestAttempt(const v1::JobRecord& record);

// A v1::Task, with its large parts still shared rather than copied in.
struct SharedTask {
  // Returns the whole message. This copies the Program, so hold no lock.
  v1::Task Build() const;

  std::shared_ptr<const v1::Task> task;
  std::shared_ptr<const v1::Program> program;
  std::vector<std::string> data_in_use;
};

// Knows what each worker should be running. A worker is always sent all of its assignments, never
// a difference, and it ends any attempt that they leave out.
//
// A worker hears of a change only once the database has it. Otherwise a coordinator that restarts
// could start an attempt twice, or bring back one that it has ended.
class Assignments {
 public:
  Assignments(JobTable& jobs, const SaveTracker& saves) : jobs_(jobs), saves_(saves) {}

  // Assigns the record's attempt to its workers. An `adopted` attempt comes from the database.
  void Add(const v1::JobRecord& record, bool adopted);
  // Call this after a change to the attempt's checkpoint requests or stop reason.
  void Update(const v1::JobRecord& record);
  // Call this before the attempt is cleared from the record.
  void Remove(const v1::JobRecord& record);
  // Records the requests of the attempt's mpirun to start Open MPI daemons on other hosts.
  void AddDaemons(const v1::AttemptReport& report);

  // Returns the task of a running attempt, without its Program.
  std::shared_ptr<const v1::Task> TaskOf(int64_t job) const { return attempts_.at(job).task; }
  const std::set<int64_t>& JobsOn(const std::string& worker_id) const;
  // Returns whether the database has the worker's assignments, so that they may be sent.
  bool AreStored(const std::string& worker_id) const;
  // The revision changes whenever the worker's assignments do, and survives a restart.
  uint64_t RevisionFor(const std::string& worker_id) const;
  // Each assignment has only the id and the kind of its task, so the message stays small.
  v1::AssignmentSet AssignedTo(const std::string& worker_id) const;
  // Returns the whole task of an attempt, or NOT_FOUND if the attempt is not running.
  absl::StatusOr<SharedTask> FindTask(const v1::AttemptId& id) const;
  // Frees what AreStored no longer needs. Call it after each save.
  void ForgetStoredChanges();

 private:
  struct Attempt {
    const v1::JobRecord* record;
    std::shared_ptr<const v1::Task> task;
    std::map<std::string, v1::Daemon> daemons;  // By the address of a host.
  };

  static v1::Assignment AssignmentFor(const Attempt& attempt, const std::string& worker_id);
  // Lists the prepared data that running jobs read, which must not be evicted from this cache.
  std::vector<std::string> DataInUse(const std::string& cache_directory) const;

  JobTable& jobs_;
  const SaveTracker& saves_;
  std::map<int64_t, Attempt> attempts_;
  std::map<std::string, std::set<int64_t>> jobs_on_;  // By the id of a worker.
  std::map<std::string, int64_t> last_change_;        // A SaveTracker revision, by worker.
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_JOBS_ASSIGNMENTS_H_
