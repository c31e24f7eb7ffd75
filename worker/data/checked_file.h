// Random access to one file of prepared data, on a disk or in an object store.

#ifndef GRADMESH_WORKER_DATA_CHECKED_FILE_H_
#define GRADMESH_WORKER_DATA_CHECKED_FILE_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/job/prepared_manifest.h"
#include "worker/data/guarded_mapping.h"
#include "worker/data/local_chunks.h"

namespace gradmesh::data {

// Checks each block against the manifest when it is first read, and reads no block that is not
// asked for. A file on a disk is mapped. An object is fetched by chunks, through LocalChunks.
// Errors are as in common/job/prepared_manifest.h. The class is thread-safe.
class CheckedFile {
 public:
  struct Source {
    FileSystem& files;
    std::string path;
    std::shared_ptr<const v1::PreparedManifest::File> listed;
    // This is null if the file is to be mapped.
    std::shared_ptr<LocalChunks> chunks;
    // If true, checked blocks are copied into this process, where later damage cannot reach them.
    bool keeps_copy = false;
  };

  // Asks for `count` items, from the item `first` of the file on. They must lie within the file.
  template <typename T>
  struct Piece {
    int64_t first;
    int64_t count;
    T* out;
  };

  static absl::StatusOr<std::unique_ptr<CheckedFile>> Open(Source source);

  const std::string& path() const { return source_.path; }
  int64_t bytes() const { return source_.listed->bytes(); }

  // Copies the Piece<T> that `piece_at` returns for each index below `pieces`. After an error,
  // nothing that was copied may be used.
  template <typename T, typename PieceAt>
  absl::Status Gather(size_t pieces, PieceAt piece_at) const {
    const GuardedMapping::Scope scope(mapping_.get());
    const T* const items = reinterpret_cast<const T*>(checked_bytes_);
    const std::atomic<bool>* const is_checked = is_checked_.data();
    std::vector<Piece<char>> others;
    for (size_t i = 0; i < pieces; ++i) {
      const Piece<T> piece = piece_at(i);
      if (piece.count == 0) continue;
      const uint64_t offset = piece.first * sizeof(T);
      const uint64_t size = piece.count * sizeof(T);
      const uint64_t block = offset / kPreparedBlockBytes;
      if ((offset + size - 1) / kPreparedBlockBytes == block &&
          is_checked[block].load(std::memory_order_acquire)) {
        std::copy_n(items + piece.first, piece.count, piece.out);
      } else {
        others.push_back({static_cast<int64_t>(offset), static_cast<int64_t>(size),
                          reinterpret_cast<char*>(piece.out)});
      }
    }
    return source_.chunks == nullptr ? GatherMapped(others) : GatherFetched(others);
  }

 private:
  explicit CheckedFile(Source source);

  absl::Status Map();
  absl::Status CheckMappedBlock(int64_t block) const;
  absl::Status GatherMapped(std::span<const Piece<char>> pieces) const;
  absl::Status CheckIsWhole() const;

  absl::Status GatherFetched(std::span<const Piece<char>> pieces) const;
  // Returns a checked chunk, from this host's cache or else from the store.
  absl::StatusOr<std::string> LoadChunk(int64_t chunk) const;
  // Puts checked blocks into `copy_`.
  void Keep(int64_t offset, std::string_view blocks) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Source source_;
  std::unique_ptr<GuardedMapping> mapping_;
  std::unique_ptr<char[]> copy_;  // NOLINT(*-avoid-c-arrays): a vector would touch all its pages.
  // The blocks that are marked as checked can be read here, in `copy_` or else in the mapping.
  const char* checked_bytes_ = nullptr;
  mutable std::vector<std::atomic<bool>> is_checked_;
  // The place and the value of the last byte in the mapping's last block that is not zero.
  int64_t sentinel_offset_ = 0;
  char sentinel_ = 0;

  mutable absl::Mutex mutex_;
  // For each chunk, this names the copy on this host that has been checked.
  mutable std::vector<LocalChunks::Ticket> tickets_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_CHECKED_FILE_H_
