#ifndef GRADMESH_CLIENT_CLI_JOB_JOB_OPTIONS_H_
#define GRADMESH_CLIENT_CLI_JOB_JOB_OPTIONS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/job_file.h"

namespace gradmesh::cli {

// A job file, and the changes to it on the command line.
struct JobOptions {
  std::string path;
  std::optional<int> ranks;
  std::optional<std::string> mesh;
  std::vector<std::string> settings;
  bool profile = false;
};

struct LoadedJob {
  JobFile file;
  v1::JobSpec resolved;
};

// Each is PATH=VALUE.
absl::Status ApplySettings(const std::vector<std::string>& settings, JobFile& file);

absl::StatusOr<LoadedJob> LoadJob(const JobOptions& options);
// With `file` in place of the options' path.
absl::StatusOr<LoadedJob> ChangeJob(JobFile file, const JobOptions& options);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_JOB_JOB_OPTIONS_H_
