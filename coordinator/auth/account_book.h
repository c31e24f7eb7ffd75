#ifndef GRADMESH_COORDINATOR_AUTH_ACCOUNT_BOOK_H_
#define GRADMESH_COORDINATOR_AUTH_ACCOUNT_BOOK_H_

#include <map>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "common/storage/file_system.h"
#include "coordinator/auth/unix_user_gate.h"
#include "gradmesh/v1/coordinator.pb.h"

namespace gradmesh::coordinator {

// Holds the accounts and their tokens, and keeps them in a file. It never returns the hash of a
// token. Thread-safe. Authenticate and List never wait for the disk.
class AccountBook {
 public:
  // With no `path`, there are no accounts, and whoever passes `gate` may do anything.
  static absl::StatusOr<std::unique_ptr<AccountBook>> Open(FileSystem& files, std::string path);

  bool has_no_accounts() const { return path_.empty(); }
  UnixUserGate& gate() { return gate_; }
  // Returns the token's account without its tokens, or UNAUTHENTICATED. Without accounts, the gate
  // checks `peer`, the caller's address, instead.
  absl::StatusOr<v1::Account> Authenticate(std::string_view token, std::string_view peer) const;

  // These four return FAILED_PRECONDITION on a cluster without accounts. List sorts by name.
  absl::StatusOr<std::vector<v1::Account>> List() const;
  absl::StatusOr<v1::Account> Update(const v1::Account& changes);
  absl::StatusOr<v1::CreateTokenResponse> CreateToken(const std::string& name);
  absl::Status RevokeToken(const std::string& id);

 private:
  using ByName = std::map<std::string, v1::Account>;

  AccountBook(FileSystem& files, std::string path) : files_(files), path_(std::move(path)) {}

  absl::Status CheckHasAccounts() const;
  // Applies a change to a copy of the accounts, which takes effect only once it is stored.
  absl::Status Change(absl::FunctionRef<absl::Status(ByName&)> change);
  void Take(ByName accounts) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  FileSystem& files_;
  const std::string path_;
  UnixUserGate gate_;
  // A change holds this while it writes the file. It takes `mutex_` only to read and to swap.
  absl::Mutex change_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  mutable absl::Mutex mutex_;
  ByName accounts_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::string> names_by_hash_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_AUTH_ACCOUNT_BOOK_H_
