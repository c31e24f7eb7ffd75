#ifndef GRADMESH_CLIENT_CLI_SCAFFOLD_SECRETS_H_
#define GRADMESH_CLIENT_CLI_SCAFFOLD_SECRETS_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/system/rpc/endpoint.h"

// The files with which the members of a cluster know each other; see docs/security.md.
namespace gradmesh::cli {

// By path within one folder.
using Secrets = std::map<std::string, std::string>;

// A folder for each of the coordinator, the workers, the administrator and Prometheus. Clients and
// workers call the first of `hosts`.
absl::StatusOr<Secrets> NewClusterSecrets(const std::vector<std::string>& hosts,
                                          const std::string& storage,
                                          const std::vector<std::string>& roots);
Secrets ClientSecrets(const Endpoint& endpoint);

// Into a new or empty folder. Only this user can read them.
absl::Status WriteSecrets(const std::string& directory, const Secrets& secrets);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_SCAFFOLD_SECRETS_H_
