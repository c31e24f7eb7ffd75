#ifndef GRADMESH_CLIENT_CLI_COMMANDS_H_
#define GRADMESH_CLIENT_CLI_COMMANDS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "client/cli/job_options.h"

// One function for each command. Results go to standard output, and progress to standard error.
namespace gradmesh::cli {

struct Arguments {
  JobOptions job;
  std::string out;
  bool wait = false;
  bool print_spec = false;
  bool resume = false;

  std::string coordinator;
  int64_t id = 0;
  std::optional<int> rank;
  bool json = false;

  // A folder, or the id of a job.
  std::string source;
  std::string step;
  bool quick = false;
};

absl::Status Run(const Arguments& arguments);
absl::Status Check(const Arguments& arguments);
absl::Status Submit(const Arguments& arguments);
absl::Status Status(const Arguments& arguments);
absl::Status Jobs(const Arguments& arguments);
absl::Status Logs(const Arguments& arguments);
absl::Status Cancel(const Arguments& arguments);
absl::Status Workers(const Arguments& arguments);
absl::Status Pause(const Arguments& arguments);
absl::Status Resume(const Arguments& arguments);
absl::Status Checkpoint(const Arguments& arguments);
absl::Status Checkpoints(const Arguments& arguments);
absl::Status Export(const Arguments& arguments);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_COMMANDS_H_
