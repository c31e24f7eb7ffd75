#ifndef GRADMESH_CLIENT_CLI_JOB_JOB_OPTIONS_H_
#define GRADMESH_CLIENT_CLI_JOB_JOB_OPTIONS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/job/job_file.h"

// Loads a job file, and applies the flags that override it: --set, --ranks, --mesh and --profile.
namespace gradmesh::cli {

// The path of a job file, and the overrides from the command line.
struct JobOptions {
  std::string path;
  std::optional<int> ranks;
  std::optional<std::string> mesh;
  std::vector<std::string> settings;
  bool profile = false;
};

struct LoadedJob {
  JobFile file;  // The job as written and overridden; it can give an error its line or flag.
  v1::JobSpec resolved;  // The job with its defaults filled in.
};

// Applies the values of --set, each of the form PATH=VALUE, in order.
absl::Status ApplySettings(const std::vector<std::string>& settings, JobFile& file);

// Reads, overrides and validates a job. An error names the line or the flag that is at fault.
absl::StatusOr<LoadedJob> LoadJob(const JobOptions& options);
// Does the same for a job that is already parsed, and ignores `options.path`.
absl::StatusOr<LoadedJob> ChangeJob(JobFile file, const JobOptions& options);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_JOB_JOB_OPTIONS_H_
