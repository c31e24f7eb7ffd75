#ifndef GRADMESH_CLIENT_CLI_SCAFFOLD_CERTIFICATES_H_
#define GRADMESH_CLIENT_CLI_SCAFFOLD_CERTIFICATES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace gradmesh::cli {

// Both in PEM.
struct KeyPair {
  std::string certificate;
  std::string key;
};

// These make P-256 keys, with certificates for ten years.
absl::StatusOr<KeyPair> MakeAuthority();
// For a server with these DNS names and IP addresses, or with none for a client.
absl::StatusOr<KeyPair> MakeCertificate(const KeyPair& authority, const std::string& name,
                                        const std::vector<std::string>& hosts);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_SCAFFOLD_CERTIFICATES_H_
