#ifndef GRADMESH_CLIENT_CLI_COMMANDS_ARGUMENTS_H_
#define GRADMESH_CLIENT_CLI_COMMANDS_ARGUMENTS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/cli/job/job_options.h"
#include "common/system/rpc/endpoint.h"

namespace gradmesh::cli {

// The parsed command line. Most fields hold the flag of the same name, whose help is in
// command_line.cc. A field keeps its default if the chosen command has no such flag.
struct Arguments {
  EndpointFlags coordinator;
  int64_t id = 0;  // A job's id. `submit` has that of --resume here, or else 0.
  bool json = false;
  std::string out;

  // Flags of `run`, `check` and `submit`.
  JobOptions job;
  bool wait = false;
  bool print_spec = false;
  bool resume = false;
  bool upload = false;
  std::string request_id;
  std::vector<std::string> labels;

  // Flags of `jobs`, `logs` and `watch`.
  std::string owner;
  std::vector<std::string> states;
  std::optional<int> rank;
  bool follow = false;
  bool once = false;

  // Flags of `checkpoints`, `export`, `predict` and `eval`.
  std::string source;  // The folder of a model or a job, or a job's id.
  std::string step;
  bool quick = false;
  std::vector<std::string> data;    // Paths, glob patterns, or "-" for standard input.
  std::vector<std::string> inputs;  // Each is COLUMN=VALUE.
  bool generate = false;
  std::optional<int64_t> max_tokens;
  std::optional<int64_t> top;
  bool on_cluster = false;

  // Flags of `new`.
  std::string label = "label";
  std::vector<std::string> columns;
  std::string task;

  bool lists_files = false;  // This is --files of `extract`.

  // Flags of the commands about workers, accounts and sharing.
  std::string name;                // The name of a worker or an account, or a token's id.
  std::vector<std::string> names;  // The accounts with which to share a job.
  bool undo = false;
  std::optional<std::string> role;
  std::optional<double> share;
  std::optional<int> quota;
  std::optional<int> max_priority;

  // Flags of `init`.
  std::vector<std::string> hosts;
  std::string storage;
  std::vector<std::string> roots;
};

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_COMMANDS_ARGUMENTS_H_
