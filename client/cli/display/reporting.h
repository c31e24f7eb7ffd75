#ifndef GRADMESH_CLIENT_CLI_DISPLAY_REPORTING_H_
#define GRADMESH_CLIENT_CLI_DISPLAY_REPORTING_H_

#include <iostream>
#include <string>

#include "client/cli/rpc/client.h"
#include "common/job/reflection.h"

// Output that several commands share: a job's progress, its result, and an answer as text or JSON.
namespace gradmesh::cli {

// Shows a job's progress until it has ended, and returns the job, even if it has failed. With
// `as_json`, prints each change as a line of JSON. `interruption` is as for Client::Watch.
absl::StatusOr<v1::Job> Follow(const Client& client, int64_t id,
                               absl::FunctionRef<absl::Status()> interruption,
                               bool as_json = false);

// Shows a warning of this command's own about a job that another thread follows.
void Warn(const Client& client, int64_t id, const std::string& warning, bool as_json);

// Prints an ended job's last evaluation and the path of its model in `directory`, which may be
// empty. If the job did not succeed, returns the reason as an error.
absl::Status PrintEnding(const v1::Job& job, std::string_view directory);

// Prints `answer` as JSON or through `format`, or returns its error.
template <typename Message>
absl::Status Print(const absl::StatusOr<Message>& answer, bool json,
                   std::string (*format)(const Message&)) {
  if (answer.ok()) std::cout << (json ? ToJson(*answer) : format(*answer));
  return answer.status();
}

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_DISPLAY_REPORTING_H_
