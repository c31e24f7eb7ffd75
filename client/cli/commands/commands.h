#ifndef GRADMESH_CLIENT_CLI_COMMANDS_COMMANDS_H_
#define GRADMESH_CLIENT_CLI_COMMANDS_COMMANDS_H_

#include "absl/status/status.h"
#include "client/cli/commands/arguments.h"

// One function for each command of `gradmesh`; command_line.cc has the help that says what it does.
// Results go to standard output, and progress to standard error. The caller prints an error, and
// exits with 2 for INVALID_ARGUMENT and with 1 for any other.
namespace gradmesh::cli {

// Defined in local_commands.cc.
absl::Status Run(const Arguments& arguments);
absl::Status Check(const Arguments& arguments);

// Defined in demo_command.cc.
absl::Status Demo(const Arguments& arguments);

// Defined in doctor_command.cc.
absl::Status Doctor(const Arguments& arguments);

// Defined in new_command.cc.
absl::Status New(const Arguments& arguments);

// Defined in extract_command.cc.
absl::Status Extract(const Arguments& arguments);

// Defined in model_commands.cc.
absl::Status Predict(const Arguments& arguments);
absl::Status Evaluate(const Arguments& arguments);

// Defined in job_commands.cc.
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

// Defined in watch_command.cc.
absl::Status Watch(const Arguments& arguments);

// Defined in checkpoint_commands.cc.
absl::Status Checkpoints(const Arguments& arguments);
absl::Status Export(const Arguments& arguments);

// Defined in cluster_commands.cc.
absl::Status Init(const Arguments& arguments);
absl::Status Workers(const Arguments& arguments);
absl::Status Drain(const Arguments& arguments);
absl::Status Backup(const Arguments& arguments);
absl::Status Accounts(const Arguments& arguments);
absl::Status Account(const Arguments& arguments);
absl::Status Token(const Arguments& arguments);
absl::Status Revoke(const Arguments& arguments);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_COMMANDS_COMMANDS_H_
