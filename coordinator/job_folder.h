#ifndef GRADMESH_COORDINATOR_JOB_FOLDER_H_
#define GRADMESH_COORDINATOR_JOB_FOLDER_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::coordinator {

// The files that the coordinator keeps for one job.
class JobFolder {
 public:
  JobFolder(FileSystem& files, std::string directory)
      : files_(&files), directory_(std::move(directory)) {}

  // Appends the records that metrics.jsonl does not have yet, and returns how many those were. They
  // are the last ones of the report.
  absl::StatusOr<int> AddRecords(const v1::AttemptReport& report);

  absl::Status AddHistory(absl::Time time, std::string_view text) const;
  absl::Status WriteStatus(const v1::Job& job) const;

  // Moves an attempt's model into the folder. After a crash it can be called again.
  absl::Status PublishModel(int attempt) const;

  // A log that does not exist yet is empty.
  absl::StatusOr<std::string> ReadLog(const v1::ReadLogRequest& request, int attempt) const;

 private:
  std::string Path(std::string_view name) const { return JoinPath(directory_, name); }
  absl::StatusOr<int64_t> CountRecords() const;

  FileSystem* files_;
  std::string directory_;
  std::optional<int64_t> records_;
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_JOB_FOLDER_H_
