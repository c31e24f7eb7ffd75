// The cache of prepared data, which jobs on the same files and features share.

#ifndef GRADMESH_WORKER_DATA_CACHE_H_
#define GRADMESH_WORKER_DATA_CACHE_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"

namespace gradmesh::data {

// A folder for each key. Many processes may fill and read the cache at once with no lock, because a
// folder appears and disappears by an atomic rename.
class Cache {
 public:
  Cache(FileSystem& files, v1::Task::Prepare options)
      : files_(files), options_(std::move(options)) {}

  // A key has 32 hexadecimal digits.
  std::string FolderOf(const std::string& key) const {
    return JoinPath(options_.cache_directory(), key);
  }

  // Calls `fill` with a draft folder, and then publishes that under the key. `fill` must call
  // MarkUsed on the draft every few minutes, or it may be evicted. If another job publishes the key
  // first, that job's folder stays.
  absl::Status Fill(const std::string& key,
                    absl::FunctionRef<absl::Status(const std::string&)> fill) const;
  void MarkUsed(const std::string& folder) const;
  void Remove(const std::string& folder) const;

  // Removes the drafts of jobs that have died, folders that have long been unused, and then the
  // least recently used ones beyond the size limit. Folders that running jobs read, or that were
  // used in the last hour, are spared.
  void Evict() const;

 private:
  absl::Time LastUse(const std::string& folder) const;
  int64_t BytesIn(const std::string& folder) const;

  FileSystem& files_;
  const v1::Task::Prepare options_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_CACHE_H_
