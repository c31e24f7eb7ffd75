#ifndef GRADMESH_CLIENT_CLI_SCAFFOLD_CERTIFICATES_H_
#define GRADMESH_CLIENT_CLI_SCAFFOLD_CERTIFICATES_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

// Creates a cluster's TLS certificates with OpenSSL. Keys are P-256, and certificates are valid for
// ten years.
namespace gradmesh::cli {

// A certificate and its private key, both in PEM.
struct KeyPair {
  std::string certificate;
  std::string key;
};

// Creates a self-signed certificate authority (CA).
absl::StatusOr<KeyPair> MakeAuthority();
// Creates a certificate that `authority` signs: a server's for the DNS names and IP addresses in
// `hosts`, or a client's if there are none. Returns INVALID_ARGUMENT for a host that is neither.
absl::StatusOr<KeyPair> MakeCertificate(const KeyPair& authority, const std::string& name,
                                        const std::vector<std::string>& hosts);

}  // namespace gradmesh::cli

#endif  // GRADMESH_CLIENT_CLI_SCAFFOLD_CERTIFICATES_H_
