#ifndef GRADMESH_CLIENT_CLI_COMMANDS_COMMANDS_H_
#define GRADMESH_CLIENT_CLI_COMMANDS_COMMANDS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/cli/job/job_options.h"
#include "common/system/rpc/endpoint.h"

// One function for each command. Results go to standard output, and progress to standard error.
namespace gradmesh::cli {

struct Arguments {
  EndpointFlags coordinator;
  int64_t id = 0;
  bool json = false;
  std::string out;

  JobOptions job;
  bool wait = false;
  bool print_spec = false;
  bool resume = false;
  bool upload = false;
  std::string request_id;
  std::vector<std::string> labels;

  std::string owner;
  std::vector<std::string> states;
  std::optional<int> rank;
  bool follow = false;
  bool once = false;

  // A folder, or the id of a job.
  std::string source;
  std::string step;
  bool quick = false;

  // Files, patterns or "-"; and cells, each as COLUMN=VALUE.
  std::vector<std::string> data;
  std::vector<std::string> inputs;
  bool generate = false;
  std::optional<int64_t> max_tokens;
  std::optional<int64_t> top;
  bool on_cluster = false;

  std::string label;
  std::vector<std::string> columns;
  std::string task;

  // Of a worker, an account or a token.
  std::string name;
  std::vector<std::string> names;
  bool undo = false;
  std::optional<std::string> role;
  std::optional<double> share;
  std::optional<int> quota;
  std::optional<int> max_priority;

  std::vector<std::string> hosts;
  std::string storage;
  std::vector<std::string> roots;
};

// local_commands.cc
absl::Status Run(const Arguments& arguments);
absl::Status Check(const Arguments& arguments);

// demo_command.cc
absl::Status Demo(const Arguments& arguments);

// doctor_command.cc
absl::Status Doctor(const Arguments& arguments);

// new_command.cc
absl::Status New(const Arguments& arguments);

// extract_command.cc
absl::Status Extract(const Arguments& arguments);

// model_commands.cc
absl::Status Predict(const Arguments& arguments);
absl::Status Evaluate(const Arguments& arguments);

// job_commands.cc
absl::Status Submit(const Arguments& arguments);
absl::Status Wait(const Arguments& arguments);
absl::Status Status(const Arguments& arguments);
absl::Status Jobs(const Arguments& arguments);
absl::Status Logs(const Arguments& arguments);
absl::Status Download(const Arguments& arguments);
absl::Status Cancel(const Arguments& arguments);
absl::Status Pause(const Arguments& arguments);
absl::Status Resume(const Arguments& arguments);
absl::Status Checkpoint(const Arguments& arguments);
absl::Status Share(const Arguments& arguments);
absl::Status Delete(const Arguments& arguments);

// watch_command.cc
absl::Status Watch(const Arguments& arguments);

// checkpoint_commands.cc
absl::Status Checkpoints(const Arguments& arguments);
absl::Status Export(const Arguments& arguments);

// cluster_commands.cc
absl::Status Init(const Arguments& arguments);
absl::Status Workers(const Arguments& arguments);
absl::Status Drain(const Arguments& arguments);
absl::Status Accounts(const Arguments& arguments);
absl::Status Account(const Arguments& arguments);
absl::Status Token(const Arguments& arguments);
absl::Status Revoke(const Arguments& arguments);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_COMMANDS_COMMANDS_H_
