// Runs gradmesh-prepare on this host, since it is the only program that can parse data files.

#ifndef GRADMESH_CLIENT_CLI_LOCAL_DATA_READER_H_
#define GRADMESH_CLIENT_CLI_LOCAL_DATA_READER_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh::cli {

// Runs a subcommand, which is the first of `arguments`, on these files. Returns its answer.
absl::StatusOr<std::string> AskDataReader(const v1::DataSpec& data,
                                          std::vector<std::string> arguments);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_LOCAL_DATA_READER_H_
