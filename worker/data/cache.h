// The cache of prepared data, which jobs on the same files and features share.

#ifndef GRADMESH_WORKER_DATA_CACHE_H_
#define GRADMESH_WORKER_DATA_CACHE_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/prepared_data.pb.h"
#include "gradmesh/v1/task.pb.h"

namespace gradmesh::data {

// Many hosts may fill and read the cache at once, on NFS or in an object store, with no lock and no
// rename. Each fill writes a folder of its own, named by the key and a random number, and commits
// it by writing the manifest. A folder without a manifest is a draft.
class Cache {
 public:
  // Writes all files but the manifest into a folder, and returns the manifest.
  using Filler = absl::FunctionRef<absl::StatusOr<v1::PreparedManifest>(const std::string& folder)>;

  Cache(FileSystem& files, v1::Task::Prepare options)
      : files_(files), options_(std::move(options)) {}

  // Returns the summary of an entry with this key, of 32 hexadecimal digits. An existing entry is
  // read in full, and if it is damaged or there is none, `fill` makes a new one.
  absl::StatusOr<v1::DataSummary> Get(const std::string& key, Filler fill) const;

 private:
  struct Search {
    std::optional<v1::DataSummary> whole;
    // These folders are drafts or damaged entries.
    std::vector<std::string> broken;
  };

  // Looks for a whole entry among the key's folders other than `own`. A damaged entry is removed.
  absl::StatusOr<Search> Find(const std::string& key, const std::string& own = "") const;
  absl::StatusOr<v1::DataSummary> Fill(const std::string& folder, Filler fill) const;
  void MarkUsed(const std::string& folder) const;
  void Remove(const std::string& folder) const;

  // Removes the drafts of jobs that have died, entries that have long been unused, and then the
  // least recently used ones beyond the size limit. Entries that running jobs read, or that were
  // used in the last hour, are spared, and so is `own`.
  void Evict(const std::string& own) const;
  absl::Time LastUse(const std::string& folder) const;

  FileSystem& files_;
  const v1::Task::Prepare options_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_CACHE_H_
