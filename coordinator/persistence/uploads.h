#ifndef GRADMESH_COORDINATOR_PERSISTENCE_UPLOADS_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_UPLOADS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/storage/file_system.h"
#include "common/system/security/digest.h"
#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::coordinator {

// Keeps the files that users have uploaded, as DIRECTORY/OWNER/SHA256. Users never share a file,
// since knowing a digest must not give access to the contents.
//
// Thread-safe. Any method but PathOf may wait for the disk, so never call one under the Engine's
// lock.
class Uploads {
 public:
  // Each owner may keep `limit` bytes.
  static absl::StatusOr<std::unique_ptr<Uploads>> Open(FileSystem& files, std::string directory,
                                                       int64_t limit);

  // Writes one chunk. The last chunk checks the file's digest and makes the file usable.
  absl::StatusOr<v1::UploadChunkResponse> Add(const std::string& owner,
                                              const v1::UploadChunkRequest& request);
  absl::StatusOr<std::string> PathOf(const std::string& owner, const std::string& sha256) const;

  // Returns FAILED_PRECONDITION unless all of a job's uploads have arrived in full.
  absl::Status CheckComplete(const v1::FileAccess& access);
  // A job's uploads are kept from Hold until Release.
  void Hold(const v1::FileAccess& access);
  void Release(const v1::FileAccess& access);
  // Removes the files that no job holds, unless a client may be about to submit a job with them.
  void Sweep();

 private:
  struct Transfer {
    absl::Mutex mutex;
    Digest digest ABSL_GUARDED_BY(mutex);
    int64_t received ABSL_GUARDED_BY(mutex) = 0;
    // The result is set once the whole file has been received.
    std::optional<absl::Status> result ABSL_GUARDED_BY(mutex);
  };

  struct Entry {
    std::string owner;
    int64_t size;
    absl::Time offered;
    // The transfer is null once the file is complete.
    std::shared_ptr<Transfer> transfer;
    int holders = 0;
  };

  Uploads(FileSystem& files, std::string directory, int64_t limit)
      : files_(files), directory_(std::move(directory)), limit_(limit) {}

  absl::StatusOr<std::shared_ptr<Transfer>> Offer(const std::string& path, const std::string& owner,
                                                  int64_t size);
  absl::Status Publish(const std::string& path, const std::string& sha256);
  void Remove(const std::string& path) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  FileSystem& files_;
  const std::string directory_;
  const int64_t limit_;
  absl::Mutex mutex_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int64_t> used_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_UPLOADS_H_
