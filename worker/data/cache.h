#ifndef GRADMESH_WORKER_DATA_CACHE_H_
#define GRADMESH_WORKER_DATA_CACHE_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/storage/file_system.h"
#include "gradmesh/v1/task.pb.h"

namespace gradmesh::data {

// Folders that many jobs fill and read at once, with no lock. Each appears whole or not at all, and
// goes so too.
class Cache {
 public:
  Cache(FileSystem& files, v1::Task::Prepare options)
      : files_(files), options_(std::move(options)) {}

  // A key has 32 hexadecimal digits.
  std::string FolderOf(const std::string& key) const {
    return JoinPath(options_.cache_directory(), key);
  }

  // `fill` writes into a draft, and must mark it as used at least every few minutes. If another job
  // gets there first, that one's folder stays.
  absl::Status Fill(const std::string& key,
                    absl::FunctionRef<absl::Status(const std::string&)> fill) const;
  void MarkUsed(const std::string& folder) const;
  void Remove(const std::string& folder) const;

  // Removes the drafts of jobs that have died, what has long been unused, and then the least
  // recently used beyond the limit. It spares what is in use, or is about to be.
  void Evict() const;

 private:
  absl::Time LastUse(const std::string& folder) const;
  int64_t BytesIn(const std::string& folder) const;

  FileSystem& files_;
  const v1::Task::Prepare options_;
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_CACHE_H_
