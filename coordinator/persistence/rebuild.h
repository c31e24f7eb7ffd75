// Compares the database with the storage, and makes its contents again from the storage.

#ifndef GRADMESH_COORDINATOR_PERSISTENCE_REBUILD_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_REBUILD_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/persistence/record_folder.h"
#include "coordinator/persistence/store.h"

namespace gradmesh::coordinator {

// What a storage says about its jobs. Finding it out takes two listings and one read.
struct StorageSurvey {
  static absl::StatusOr<StorageSurvey> Take(FileSystem& files, std::string storage, std::string id);

  std::string DirectoryOf(int64_t job) const;

  std::string storage;
  std::string id;
  // The summary is absent if it is damaged, or if no coordinator has written it yet.
  std::optional<RecordFolder::Summary> summary;
  RecordFolder::Listing copies;
  std::set<int64_t> job_folders;
};

// Returns why the database cannot be trusted, as the end of a sentence about it, such as "is
// missing or empty". Returns an empty string if it agrees with the storage.
absl::StatusOr<std::string> FindDatabaseFault(FileSystem& files, const StorageSurvey& survey,
                                              const Store::Contents& database);

// Returns the contents for a new database. Each job comes from the newer of its copy in the storage
// and its record in `old`, or failing both, from its folder. A job whose last changes are unknown
// is shared with nobody and does not run by itself. No file is changed.
absl::StatusOr<Store::Contents> RebuildContents(FileSystem& files, const StorageSurvey& survey,
                                                Store::Contents old);

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_REBUILD_H_
