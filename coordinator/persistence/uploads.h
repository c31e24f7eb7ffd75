#ifndef GRADMESH_COORDINATOR_PERSISTENCE_UPLOADS_H_
#define GRADMESH_COORDINATOR_PERSISTENCE_UPLOADS_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "common/storage/file_system.h"
#include "common/system/security/digest.h"
#include "gradmesh/v1/cluster.pb.h"

namespace gradmesh::coordinator {

// Keeps the files that users have uploaded, as DIRECTORY/OWNER/SHA256. Users never share a file,
// since knowing a digest must not give access to the contents.
//
// Thread-safe. Add and Sweep wait for the storage, so never call them under the Engine's lock. They
// hold up only other calls of Add for the same file.
class Uploads {
 public:
  // A transfer that has begun holds an open draft, or some parts of an object in memory. So only
  // this many may be under way at once.
  static constexpr int kMostWriters = 64;
  static constexpr int kMostWritersOfOwner = 16;

  // Removes the unfinished uploads of an earlier process, which needs no free space, and lists the
  // stored files. Each owner may keep `limit` bytes.
  static absl::StatusOr<std::unique_ptr<Uploads>> Open(FileSystem& files, std::string directory,
                                                       int64_t limit);

  // Writes one chunk. The last chunk checks the file's digest and makes the file usable. After an
  // error of the storage, the upload must start again.
  //
  // If the file is stored already, a chunk at offset 0 has it verified. A sound file counts as
  // received, and a damaged one is asked for again.
  absl::StatusOr<v1::UploadChunkResponse> Add(const std::string& owner,
                                              const v1::UploadChunkRequest& request);
  absl::StatusOr<std::string> PathOf(const std::string& owner, const std::string& sha256) const;

  // Returns FAILED_PRECONDITION unless all of a job's uploads have arrived in full.
  absl::Status CheckComplete(const v1::FileAccess& access);
  // A job's uploads are kept from Hold until Release.
  void Hold(const v1::FileAccess& access);
  void Release(const v1::FileAccess& access);
  // Drops abandoned transfers. Removes the files that no job holds, unless a client may be about to
  // submit a job with them.
  void Sweep(absl::Time now = absl::Now());

 private:
  // One pass over a file: over the stored one to verify it, or over a client's chunks to write it.
  struct Transfer {
    int64_t size = 0;
    bool verifies = false;
    int64_t done = 0;
    Digest digest;
    // The writer is made for the first chunk, since a client may first ask about all of its files.
    std::unique_ptr<Writer> writer;
  };

  struct Entry {
    std::string owner;
    // The size of the file in the storage, if there is one. That file may be damaged.
    std::optional<int64_t> stored;
    // The size that a client has announced, while the file is being received.
    std::optional<int64_t> incoming;
    absl::Time offered;
    // A call that has claimed the file takes the transfer out, and uses it without the mutex.
    std::unique_ptr<Transfer> transfer;
    absl::Time last_chunk;
    // This is true from a transfer's completion until a later one fails, is dropped or finds
    // damage.
    bool was_completed = false;
  };

  Uploads(FileSystem& files, std::string directory, int64_t limit)
      : files_(files), directory_(std::move(directory)), limit_(limit) {}

  // Claim waits until no other call works on the file, and returns its transfer if it has one.
  // Unclaim puts the transfer back, or with null gives up the quota and the writer's place.
  std::unique_ptr<Transfer> Claim(const std::string& path, const std::string& owner);
  void Unclaim(const std::string& path, std::unique_ptr<Transfer> transfer);

  // The next seven methods work on a claimed file.
  //
  // Clients that offer a file at the same time share a transfer. This returns whether the request
  // continues one that another client has completed.
  bool IsOfCompletedTransfer(const std::string& path, const v1::UploadChunkRequest& request,
                             const Transfer* transfer);
  // Returns whether the file is complete.
  absl::StatusOr<bool> Advance(const std::string& path, const v1::UploadChunkRequest& request,
                               std::unique_ptr<Transfer>& transfer);
  absl::Status Reserve(const std::string& path, int64_t size);
  absl::Status CheckRoom(const std::string& path, int64_t size);
  absl::Status BeginWriting(const std::string& path, Transfer& transfer);
  absl::StatusOr<bool> Write(const std::string& path, std::string_view data, Transfer& transfer);
  // Hashes some more of a stored file. Returns DATA_LOSS or the reader's error if it is damaged.
  absl::StatusOr<bool> Verify(const std::string& path, Transfer& transfer);

  // Drops the transfers in `folder` whose last chunk came before `oldest`, and returns whether
  // there was one.
  bool DropTransfers(const std::string& folder, absl::Time oldest);
  // Calls `claim`. If that fails, drops the idle transfers in `folder` and calls it again.
  absl::Status WithRoomIn(const std::string& folder, absl::FunctionRef<absl::Status()> claim);
  void SetSizes(Entry& entry, std::optional<int64_t> stored, std::optional<int64_t> incoming)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  FileSystem& files_;
  const std::string directory_;
  const int64_t limit_;
  absl::Mutex mutex_;
  // These four are keyed by the path of the stored file. A job may hold a file that is missing.
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int> holders_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> claimed_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> being_written_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int64_t> used_by_owner_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradmesh::coordinator

#endif  // GRADMESH_COORDINATOR_PERSISTENCE_UPLOADS_H_
