#include "worker/data/checked_file.h"

#include <iterator>
#include <map>

#include "common/base/box.h"
#include "common/base/parallel.h"
#include "common/base/status.h"
#include "worker/data/hash.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kFetchBytes = LocalChunks::kChunkBytes;
static_assert(kFetchBytes % kPreparedBlockBytes == 0);

// The rows of a shuffled batch lie in many chunks, and a request to a store mostly waits.
constexpr size_t kFetchesAtOnce = 8;

}  // namespace

CheckedFile::CheckedFile(Source source)
    : source_(std::move(source)),
      is_checked_(CeilDiv(bytes(), kPreparedBlockBytes)),
      tickets_(source_.chunks == nullptr ? 0 : CeilDiv(bytes(), kFetchBytes)) {
  if (!source_.keeps_copy) return;
  copy_ = std::make_unique_for_overwrite<char[]>(bytes());  // NOLINT(*-avoid-c-arrays)
  checked_bytes_ = copy_.get();
}

absl::StatusOr<std::unique_ptr<CheckedFile>> CheckedFile::Open(Source source) {
  std::unique_ptr<CheckedFile> file(new CheckedFile(std::move(source)));
  if (file->source_.chunks == nullptr) GM_RETURN_IF_ERROR(file->Map());
  return file;
}

absl::Status CheckedFile::Map() {
  GM_ASSIGN_OR_RETURN(const auto file, OpenPreparedFile(source_.files, path(), *source_.listed));
  GM_ASSIGN_OR_RETURN(auto mapped, file->Map());
  if (std::ssize(*mapped) != bytes()) return PreparedDataDamage(path(), "has changed in size");
  mapping_ = std::make_unique<GuardedMapping>(std::move(mapped));
  if (source_.keeps_copy || bytes() == 0) return absl::OkStatus();
  checked_bytes_ = mapping_->bytes().data();
  const int64_t start = (bytes() - 1) / kPreparedBlockBytes * kPreparedBlockBytes;
  std::string last(bytes() - start, '\0');
  GM_RETURN_IF_ERROR(ReadPreparedBlocks(*file, path(), *source_.listed, start, last));
  const size_t position = std::min(last.find_last_not_of('\0'), last.size() - 1);
  sentinel_offset_ = start + static_cast<int64_t>(position);
  sentinel_ = last[position];
  return absl::OkStatus();
}

absl::Status CheckedFile::CheckMappedBlock(int64_t block) const {
  if (is_checked_[block].load(std::memory_order_acquire)) return absl::OkStatus();
  const int64_t offset = block * kPreparedBlockBytes;
  const std::string_view mapped = mapping_->bytes().substr(offset, kPreparedBlockBytes);
  if (!source_.keeps_copy) {
    GM_RETURN_IF_ERROR(CheckPreparedBlocks(path(), *source_.listed, offset, mapped));
    is_checked_[block].store(true, std::memory_order_release);
    return absl::OkStatus();
  }
  const std::string copied(mapped);
  GM_RETURN_IF_ERROR(CheckPreparedBlocks(path(), *source_.listed, offset, copied));
  const absl::MutexLock lock(mutex_);
  Keep(offset, copied);
  return absl::OkStatus();
}

void CheckedFile::Keep(int64_t offset, std::string_view blocks) const {
  for (int64_t at = 0; at < std::ssize(blocks); at += kPreparedBlockBytes) {
    std::atomic<bool>& is_kept = is_checked_[(offset + at) / kPreparedBlockBytes];
    if (is_kept.load(std::memory_order_relaxed)) continue;
    blocks.copy(&copy_[offset + at], kPreparedBlockBytes, at);
    is_kept.store(true, std::memory_order_release);
  }
}

absl::Status CheckedFile::GatherMapped(std::span<const Piece<char>> pieces) const {
  for (const Piece<char>& piece : pieces) {
    const int64_t end = CeilDiv(piece.first + piece.count, kPreparedBlockBytes);
    for (int64_t block = piece.first / kPreparedBlockBytes; block < end; ++block) {
      GM_RETURN_IF_ERROR(CheckMappedBlock(block));
    }
    std::copy_n(checked_bytes_ + piece.first, piece.count, piece.out);
  }
  return source_.keeps_copy || bytes() == 0 ? absl::OkStatus() : CheckIsWhole();
}

// The page in which a file is cut raises no signal, and reads as zeros after the cut. A cut before
// the last page makes the last byte fault, and one that loses more than zeros of the last page
// clears the sentinel. Neither test needs a system call.
absl::Status CheckedFile::CheckIsWhole() const {
  std::atomic_thread_fence(std::memory_order_acquire);
  const volatile char* const mapped = checked_bytes_;
  const char last = sentinel_offset_ == bytes() - 1 ? sentinel_ : '\0';
  if (mapped[bytes() - 1] == last && mapped[sentinel_offset_] == sentinel_ &&
      !mapping_->has_failed()) {
    return absl::OkStatus();
  }
  return PreparedDataDamage(path(), "was cut short, changed or removed while it was being read");
}

absl::Status CheckedFile::GatherFetched(std::span<const Piece<char>> pieces) const {
  if (pieces.empty()) return absl::OkStatus();
  // A chunk is loaded once for all its pieces, so a batch gets through a cache of any size.
  std::map<int64_t, std::vector<Piece<char>>> missing;
  {
    const absl::MutexLock lock(mutex_);
    for (Piece<char> rest : pieces) {
      while (rest.count > 0) {
        const int64_t chunk = rest.first / kFetchBytes;
        const int64_t offset = rest.first % kFetchBytes;
        const int64_t size = std::min(rest.count, kFetchBytes - offset);
        if (source_.keeps_copy && is_checked_[rest.first / kPreparedBlockBytes]) {
          std::copy_n(checked_bytes_ + rest.first, size, rest.out);
        } else if (!source_.chunks->Copy(tickets_[chunk], offset, std::span(rest.out, size))) {
          missing[chunk].push_back({offset, size, rest.out});
        }
        rest = {rest.first + size, rest.count - size, rest.out + size};
      }
    }
  }
  const std::vector<std::pair<int64_t, std::vector<Piece<char>>>> listed(
      std::move_iterator(missing.begin()), std::move_iterator(missing.end()));
  return ForEachInParallel(listed.size(), kFetchesAtOnce, [&](size_t i) -> absl::Status {
    const auto& [chunk, parts] = listed[i];
    GM_ASSIGN_OR_RETURN(const std::string loaded, LoadChunk(chunk));
    for (const Piece<char>& part : parts) loaded.copy(part.out, part.count, part.first);
    return absl::OkStatus();
  });
}

absl::StatusOr<std::string> CheckedFile::LoadChunk(int64_t chunk) const {
  const v1::PreparedManifest::File& listed = *source_.listed;
  const int64_t offset = chunk * kFetchBytes;
  // No two fills of the cache share a folder, so a path always stands for the same bytes.
  const uint64_t key = StableHash(absl::StrCat(chunk, " ", path()));
  std::string loaded(std::min(kFetchBytes, bytes() - offset), '\0');
  LocalChunks::Ticket ticket = source_.chunks->Find(key);
  if (!source_.chunks->Copy(ticket, 0, loaded) ||
      !CheckPreparedBlocks(path(), listed, offset, loaded).ok()) {
    // An object that stayed open would read ahead, and hold on to what it has read.
    GM_ASSIGN_OR_RETURN(const auto file, OpenPreparedFile(source_.files, path(), listed));
    GM_RETURN_IF_ERROR(ReadPreparedBlocks(*file, path(), listed, offset, loaded));
    ticket = source_.chunks->Store(key, loaded);
  }
  const absl::MutexLock lock(mutex_);
  if (source_.keeps_copy) {
    Keep(offset, loaded);
  } else {
    tickets_[chunk] = ticket;
  }
  return loaded;
}

}  // namespace gradmesh::data
