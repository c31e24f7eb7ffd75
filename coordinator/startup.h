// Opens the storage and the database when the coordinator starts. Nothing is changed until both
// have been found to be there and to agree, and since no worker is answered before then, a
// coordinator that refuses to start ends no ranks.

#ifndef GRADMESH_COORDINATOR_STARTUP_H_
#define GRADMESH_COORDINATOR_STARTUP_H_

#include <memory>
#include <string>
#include <vector>

#include "common/storage/log_spool.h"
#include "coordinator/options.h"
#include "coordinator/persistence/store.h"
#include "coordinator/persistence/uploads.h"

namespace gradmesh::coordinator {

// All that the coordinator stores. Each member may use those before it.
struct Persistence {
  std::string storage_id;
  std::vector<std::unique_ptr<FileLock>> locks;
  // All parts reach the storage through `files`, which passes their calls on to `guard`.
  std::unique_ptr<FileSystem> guard;
  std::unique_ptr<LogSpool> files;
  std::unique_ptr<Uploads> uploads;
  std::unique_ptr<Store> store;
};

// Checks, locks and opens all that, and upgrades or rebuilds the database if need be. It adds the
// storage's markers to `options`, and puts what the database has into `contents`.
absl::StatusOr<Persistence> OpenPersistence(FileSystem& bare, Options& options,
                                            Store::Contents& contents);

// Returns the coordinator's own files and folders, which jobs must not read.
std::vector<std::string> PrivatePathsOf(const Options& options);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_STARTUP_H_
