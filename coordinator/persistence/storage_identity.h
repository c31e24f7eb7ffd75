// Makes sure at the start that the storage is mounted, and is the one that this coordinator has
// used before. A bare mount point looks just like a new storage, so the evidence must come from
// outside: from the database, or from a memo on this host if the database lies in the storage.

#ifndef GRADMESH_COORDINATOR_PERSISTENCE_STORAGE_IDENTITY_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_STORAGE_IDENTITY_H_

#include <string>

#include "absl/status/statusor.h"
#include "common/storage/file_system.h"
#include "coordinator/options.h"
#include "coordinator/persistence/store.h"

namespace gradmesh::coordinator {

// Returns the path of a storage's memo: beside the file of accounts if there is one, and else in
// the user's state folder. It is empty if the storage needs no memo or the user has no such folder.
std::string StorageMemoPath(const std::string& storage, const std::string& accounts);

// Returns the storage's id, or an empty string if the storage is new. Returns FAILED_PRECONDITION
// if it should have an id and has none, or not the one in the memo.
absl::StatusOr<std::string> IdentifyStorage(FileSystem& files, const Options& options,
                                            const Store::Contents& database);

// Writes the memo, unless it has this id already.
absl::Status RememberStorage(FileSystem& files, const Options& options, const std::string& id);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_STORAGE_IDENTITY_H_
