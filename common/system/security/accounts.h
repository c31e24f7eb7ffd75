// Validates accounts and issues their tokens; see docs/security.md.

#ifndef GRADMESH_COMMON_SYSTEM_SECURITY_ACCOUNTS_H_
#define GRADMESH_COMMON_SYSTEM_SECURITY_ACCOUNTS_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "gradmesh/v1/accounts.pb.h"

namespace gradmesh {

inline bool IsAdmin(const v1::Account& account) { return account.role() == "admin"; }
inline bool IsWorker(const v1::Account& account) { return account.role() == "worker"; }

// Returns INVALID_ARGUMENT unless the name is valid. A valid name is also safe as a folder's name.
absl::Status CheckAccountName(std::string_view name);
// Validates an account, and fills in its defaults.
absl::Status ResolveAccount(v1::Account& account);

// Creates a token and returns its secret text. The account keeps only the hash, which needs no salt
// or stretching since the token is random.
std::string AddToken(v1::Account& account);
std::string HashOfToken(std::string_view token);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_SYSTEM_SECURITY_ACCOUNTS_H_
