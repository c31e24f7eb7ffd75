#include "worker/data/local_chunks.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <random>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "common/base/status.h"

namespace gradmesh::data {
namespace {

// The file's name ends in its number of slots, so a change of the limit starts another file.
constexpr std::string_view kChunksPrefix = "chunks-";

template <typename T>
std::string_view RawBytesOf(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(T)};
}

// Locks or unlocks the byte that stands for a slot. It never waits, since the holder may be frozen.
bool SetSlotLock(int descriptor, int64_t slot, int16_t type) {
  struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1};
  return fcntl(descriptor, F_OFD_SETLK, &range) == 0;
}

uint64_t NewStamp() {
  std::random_device random;
  return uint64_t{random()} << 32 | random() | 1;
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalChunks>> LocalChunks::Open(const std::string& folder,
                                                               int64_t limit) {
  // No file system has trouble with a sparse file of this many slots, or 4 TiB.
  constexpr int64_t kMostSlots = 1 << 22;
  constexpr int64_t kPageBytes = 4096;
  const int64_t slots = std::clamp<int64_t>(
      (limit - kPageBytes) / (kChunkBytes + int64_t{sizeof(Slot)}), 0, kMostSlots);
  std::unique_ptr<LocalChunks> chunks(new LocalChunks(folder, slots));
  if (slots == 0) return chunks;
  const absl::MutexLock lock(chunks->mutex_);
  GM_RETURN_IF_ERROR(Annotate("the worker's cache of data", chunks->MapFile()));
  return chunks;
}

LocalChunks::~LocalChunks() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status LocalChunks::MapFile() {
  FileSystem& disk = LocalFileSystem();
  mapping_.reset();
  GM_RETURN_IF_ERROR(disk.MakeDirectories(folder_));
  const std::string name = absl::StrCat(kChunksPrefix, slots_);
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> names, disk.List(folder_));
  for (const std::string& other : names) {
    if (other == name || !other.starts_with(kChunksPrefix)) continue;
    GM_RETURN_IF_ERROR(disk.RemoveAll(JoinPath(folder_, other)));
  }
  const std::string path = JoinPath(folder_, name);
  if (descriptor_ >= 0) close(descriptor_);
  descriptor_ = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  if (descriptor_ < 0) {
    return SystemError(errno, "cannot open ", path);
  }
  // The locks and the writes must be on one file, even if another takes its name meanwhile.
  GM_ASSIGN_OR_RETURN(file_, disk.Edit(absl::StrCat("/proc/self/fd/", descriptor_)));
  GM_RETURN_IF_ERROR(Annotate(path, file_->Resize(OffsetOfSlot(slots_))));
  GM_ASSIGN_OR_RETURN(auto bytes, file_->Map());
  if (std::ssize(*bytes) < OffsetOfSlot(slots_)) {
    return absl::UnavailableError(path + " was cut short while it was being opened");
  }
  mapping_ = std::make_unique<GuardedMapping>(std::move(bytes));
  return absl::OkStatus();
}

bool LocalChunks::IsUsable() {
  if (mapping_ != nullptr && !mapping_->has_failed()) return true;
  return slots_ > 0 && MapFile().ok();
}

int64_t LocalChunks::OffsetOfSlot(int64_t slot) const {
  return slots_ * kChunkBytes + slot * int64_t{sizeof(Slot)};
}

const volatile LocalChunks::Slot& LocalChunks::SlotAt(int64_t slot) const {
  return *reinterpret_cast<const volatile Slot*>(mapping_->bytes().data() + OffsetOfSlot(slot));
}

LocalChunks::Ticket LocalChunks::Find(uint64_t key) {
  const absl::MutexLock lock(mutex_);
  if (!IsUsable()) return {};
  const GuardedMapping::Scope scope(mapping_.get());
  for (int64_t slot = 0; slot < slots_; ++slot) {
    const uint64_t stamp = SlotAt(slot).stamp;
    if (stamp == 0 || SlotAt(slot).key != key) continue;
    const int64_t now = absl::ToUnixMicros(absl::Now());
    file_->WriteAt(OffsetOfSlot(slot) + int64_t{offsetof(Slot, used)}, RawBytesOf(now))
        .IgnoreError();
    return {slot, stamp};
  }
  return {};
}

std::optional<int64_t> LocalChunks::LockSlotFor(uint64_t key) {
  constexpr size_t kMostTries = 16;
  // On a disk that is nearly full, only slots that already have their space are written.
  const bool may_grow = LocalFileSystem().CheckRoom(folder_, kChunkBytes).ok();
  const GuardedMapping::Scope scope(mapping_.get());
  for (std::set<int64_t> busy; busy.size() < kMostTries;) {
    std::optional<int64_t> best;
    int64_t oldest = INT64_MAX;
    for (int64_t slot = 0; slot < slots_; ++slot) {
      const int64_t used = SlotAt(slot).key == key ? INT64_MIN : SlotAt(slot).used;
      if (used >= oldest || (used == 0 && !may_grow) || busy.contains(slot)) continue;
      oldest = used;
      best = slot;
    }
    if (!best || SetSlotLock(descriptor_, *best, F_WRLCK)) return best;
    if (oldest == INT64_MIN) break;  // Another process is storing this very chunk.
    busy.insert(*best);
  }
  return std::nullopt;
}

LocalChunks::Ticket LocalChunks::Store(uint64_t key, std::string_view bytes) {
  const absl::MutexLock lock(mutex_);
  if (!IsUsable()) return {};
  const std::optional<int64_t> slot = LockSlotFor(key);
  if (!slot) return {};
  const absl::Cleanup unlock = [descriptor = descriptor_, at = *slot] {
    SetSlotLock(descriptor, at, F_UNLCK);
  };
  const Slot emptied = {.key = key, .used = absl::ToUnixMicros(absl::Now())};
  const Slot filled = {.key = key, .used = emptied.used, .stamp = NewStamp()};
  const bool is_stored = file_->WriteAt(OffsetOfSlot(*slot), RawBytesOf(emptied)).ok() &&
                         file_->WriteAt(*slot * kChunkBytes, bytes).ok() &&
                         file_->WriteAt(OffsetOfSlot(*slot), RawBytesOf(filled)).ok();
  return is_stored ? Ticket{*slot, filled.stamp} : Ticket{};
}

bool LocalChunks::Copy(Ticket ticket, int64_t offset, std::span<char> out) {
  const absl::MutexLock lock(mutex_);
  if (ticket.stamp == 0 || mapping_ == nullptr) return false;
  const GuardedMapping::Scope scope(mapping_.get());
  std::atomic_thread_fence(std::memory_order_acquire);
  mapping_->bytes().copy(out.data(), out.size(), ticket.slot * kChunkBytes + offset);
  return !mapping_->has_failed() && SlotAt(ticket.slot).stamp == ticket.stamp;
}

}  // namespace gradmesh::data
