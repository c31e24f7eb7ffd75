#ifndef GRADMESH_COORDINATOR_UPLOADS_H_
#define GRADMESH_COORDINATOR_UPLOADS_H_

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

// The files that users have sent, as DIRECTORY/OWNER/SHA256. Users never share one, since knowing a
// digest must not give the contents. Thread-safe.
class Uploads {
 public:
  // `limit` is in bytes, for each owner.
  static absl::StatusOr<std::unique_ptr<Uploads>> Open(FileSystem& files, std::string directory,
                                                       int64_t limit);

  absl::StatusOr<v1::UploadChunkResponse> Add(const std::string& owner,
                                              const v1::UploadChunkRequest& request);
  absl::StatusOr<std::string> PathOf(const std::string& owner, const std::string& sha256) const;

  absl::Status CheckComplete(const v1::FileAccess& access);
  // A job's uploads stay between these two.
  void Hold(const v1::FileAccess& access);
  void Release(const v1::FileAccess& access);
  // Removes those that no job holds, unless a client may be about to submit one with them.
  void Sweep();

 private:
  struct Transfer {
    absl::Mutex mutex;
    Digest digest ABSL_GUARDED_BY(mutex);
    int64_t received ABSL_GUARDED_BY(mutex) = 0;
    // Set once all has been received.
    std::optional<absl::Status> result ABSL_GUARDED_BY(mutex);
  };

  struct Entry {
    std::string owner;
    int64_t size;
    absl::Time offered;
    // Null once it is complete.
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

#endif  // GRADMESH_COORDINATOR_UPLOADS_H_
