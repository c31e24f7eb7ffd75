// A worker's bounded cache of the prepared data that lies in an object store.

#ifndef GRADMESH_WORKER_DATA_LOCAL_CHUNKS_H_
#define GRADMESH_WORKER_DATA_LOCAL_CHUNKS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/storage/file_system.h"
#include "worker/data/guarded_mapping.h"

namespace gradmesh::data {

// Keeps chunks of files in the slots of one sparse file, which all ranks of a host map. The file
// has a fixed size, so it keeps its bound whatever the ranks do and whenever they die. A new chunk
// takes the slot of the one that was stored or found longest ago.
//
// Nothing is synced and nothing is trusted: the caller checks a chunk that it has found. Readers
// take no file lock. Each write gives its slot a new stamp, and a copy counts only if the slot has
// the reader's stamp afterwards. The class is thread-safe.
class LocalChunks {
 public:
  static constexpr int64_t kChunkBytes = 1 << 20;

  // Names one write of one slot. The default value names none.
  struct Ticket {
    int64_t slot = 0;
    uint64_t stamp = 0;
  };

  // Opens the cache in a folder of this host. It takes at most `limit` bytes there.
  static absl::StatusOr<std::unique_ptr<LocalChunks>> Open(const std::string& folder,
                                                           int64_t limit);

  LocalChunks(const LocalChunks&) = delete;
  LocalChunks& operator=(const LocalChunks&) = delete;
  ~LocalChunks();

  // `key` is a hash of the chunk's file and position.
  Ticket Find(uint64_t key);
  // Replaces any chunk with this key. Storing nothing is no error, and happens on a full disk.
  Ticket Store(uint64_t key, std::string_view bytes);
  // Copies a part of a chunk. Returns false if the chunk has gone, and `out` is then undefined.
  bool Copy(Ticket ticket, int64_t offset, std::span<char> out);

 private:
  // The table of slots follows the chunks, so a file that is cut short loses its stamps first.
  struct Slot {
    uint64_t key = 0;
    // The time of the last Store or Find, in microseconds; 0 if the slot has never been written.
    int64_t used = 0;
    // The stamp is 0 while the slot holds no chunk.
    uint64_t stamp = 0;
  };

  LocalChunks(std::string folder, int64_t slots) : folder_(std::move(folder)), slots_(slots) {}

  absl::Status MapFile() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Maps the file again if it has been cut short. Returns whether there is a mapping.
  bool IsUsable() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t OffsetOfSlot(int64_t slot) const;
  const volatile Slot& SlotAt(int64_t slot) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes the file lock of the best slot for a chunk, among those that no other process writes.
  std::optional<int64_t> LockSlotFor(uint64_t key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string folder_;
  const int64_t slots_;
  absl::Mutex mutex_;
  // This descriptor of the file serves for locks.
  int descriptor_ ABSL_GUARDED_BY(mutex_) = -1;
  std::unique_ptr<MutableFile> file_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<GuardedMapping> mapping_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_LOCAL_CHUNKS_H_
