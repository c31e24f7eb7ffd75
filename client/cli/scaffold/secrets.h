#ifndef GRADMESH_CLIENT_CLI_SCAFFOLD_SECRETS_H_
#define GRADMESH_CLIENT_CLI_SCAFFOLD_SECRETS_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/system/rpc/endpoint.h"

// Generates the certificates, tokens and config files with which the members of a cluster
// authenticate each other, for `gradmesh init` and `gradmesh token`. See docs/security.md.
namespace gradmesh::cli {

// Maps each file's relative path to its contents.
using Secrets = std::map<std::string, std::string>;

// Returns the CA's key, and a folder each for the coordinator, the workers, the administrator and
// Prometheus. `hosts` must not be empty: clients and workers connect to the first.
absl::StatusOr<Secrets> NewClusterSecrets(const std::vector<std::string>& hosts,
                                          const std::string& storage,
                                          const std::vector<std::string>& roots);

// Returns the CA certificate, the token and the config file with which a client reaches `endpoint`.
Secrets ClientSecrets(const Endpoint& endpoint);

// Writes the files into a new or empty folder, readable by this user alone. To that end it changes
// the process's umask, and does not restore it.
absl::Status WriteSecrets(const std::string& directory, const Secrets& secrets);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_SCAFFOLD_SECRETS_H_
