#ifndef GRADMESH_CLIENT_CLI_LOCAL_EMPTY_FOLDER_H_
#define GRADMESH_CLIENT_CLI_LOCAL_EMPTY_FOLDER_H_

#include <string>

#include "absl/status/status.h"

namespace gradmesh::cli {

// Returns INVALID_ARGUMENT unless `directory` is absent or an empty folder. Commands that fill a
// folder call this first, so that they never overwrite a user's files.
absl::Status CheckIsNewOrEmpty(const std::string& directory);

// Returns INVALID_ARGUMENT if anything is at `path`, which the flag --out has named.
absl::Status CheckIsNewFile(const std::string& path);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_LOCAL_EMPTY_FOLDER_H_
