#ifndef GRADMESH_COORDINATOR_API_JOB_SUBMITTER_H_
#define GRADMESH_COORDINATOR_API_JOB_SUBMITTER_H_

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/job/resolve.h"
#include "coordinator/engine.h"
#include "coordinator/options.h"
#include "coordinator/persistence/uploads.h"

namespace gradmesh::coordinator {

// Checks a new job, gives it an id and a folder, stores it, and only then hands it to the
// StateMachine. The work runs on the caller's thread, and submissions do not wait for each other
// except in the database. Thread-safe.
class JobSubmitter {
 public:
  // `last_id` is the highest id that a job has ever had.
  JobSubmitter(const Options& options, Engine& engine, FileSystem& files, Store& store,
               Uploads& uploads, int64_t last_id)
      : options_(options),
        engine_(engine),
        files_(files),
        store_(store),
        uploads_(uploads),
        last_id_(last_id) {}

  // Returns the new job, or the caller's earlier one if that has the same request id.
  absl::StatusOr<v1::Job> Submit(const v1::Account& caller, const v1::SubmitJobRequest& request);

 private:
  // Parses and checks all that does not depend on other jobs.
  absl::StatusOr<v1::JobRecord> NewRecord(const v1::Account& caller,
                                          const v1::SubmitJobRequest& request) const;
  // Checks the caller's limit, and links the record to the jobs that it resumes or reads from.
  absl::Status CheckAgainstJobs(const JobTable& jobs, const v1::Account& caller,
                                const std::vector<NamedPath>& paths, v1::JobRecord& record) const;
  absl::Status GrantPath(const JobTable& jobs, const v1::Account& caller, const std::string& given,
                         v1::FileAccess& access) const;
  // Does all of the submission's work on files and the database.
  absl::Status Persist(v1::JobRecord& record);
  absl::StatusOr<int64_t> TakeId();

  const Options& options_;
  Engine& engine_;
  FileSystem& files_;
  Store& store_;
  Uploads& uploads_;
  std::atomic<int64_t> last_id_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_API_JOB_SUBMITTER_H_
