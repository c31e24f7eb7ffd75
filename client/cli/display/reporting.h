#ifndef GRADMESH_CLIENT_CLI_DISPLAY_REPORTING_H_
#define GRADMESH_CLIENT_CLI_DISPLAY_REPORTING_H_

#include <iostream>
#include <string>

#include "client/cli/rpc/client.h"
#include "common/job/reflection.h"

// What several commands print.
namespace gradmesh::cli {

// Shows a job's progress until it has ended.
absl::StatusOr<v1::Job> Follow(const Client& client, int64_t id,
                               absl::FunctionRef<absl::Status()> interruption,
                               bool as_json = false);

// Prints a job's result, or returns why it has none.
absl::Status PrintEnding(const v1::Job& job, std::string_view directory);

template <typename Message>
absl::Status Print(const absl::StatusOr<Message>& answer, bool json,
                   std::string (*format)(const Message&)) {
  if (answer.ok()) std::cout << (json ? ToJson(*answer) : format(*answer));
  return answer.status();
}

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_DISPLAY_REPORTING_H_
