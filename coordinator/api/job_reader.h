#ifndef GRADMESH_COORDINATOR_API_JOB_READER_H_
#define GRADMESH_COORDINATOR_API_JOB_READER_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "coordinator/engine.h"

namespace gradmesh::coordinator {

// Returns the job's record if the caller may read it, and else NOT_FOUND or PERMISSION_DENIED.
absl::StatusOr<const v1::JobRecord*> FindReadable(const JobTable& jobs, const v1::Account& caller,
                                                  int64_t id);

// Serves a job's status, logs and files to clients. Files are read on the caller's thread and with
// no lock, so a hung folder holds up only the calls that read it. Thread-safe.
class JobReader {
 public:
  JobReader(const Engine& engine, FileSystem& files) : engine_(engine), files_(files) {}

  // Returns as much of the job as the caller may see, as soon as it has ended or the timeout is
  // over. It touches no file.
  absl::StatusOr<v1::Job> AwaitEnd(const v1::Account& caller, int64_t id,
                                   absl::Duration timeout = {}) const;
  absl::StatusOr<v1::ReadLogResponse> ReadLog(const v1::Account& caller,
                                              const v1::ReadLogRequest& request) const;
  absl::StatusOr<v1::ReadJobFileResponse> ReadJobFile(const v1::Account& caller,
                                                      const v1::ReadJobFileRequest& request) const;

 private:
  const Engine& engine_;
  FileSystem& files_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_API_JOB_READER_H_
