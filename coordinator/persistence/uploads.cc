#include "coordinator/persistence/uploads.h"

#include <algorithm>
#include <cerrno>
#include <vector>

#include "absl/log/log.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "re2/re2.h"

namespace gradmesh::coordinator {
namespace {

constexpr int64_t kLargestChunk = 2 << 20;
// A large file is verified over several calls, so that none of them passes its deadline.
constexpr int64_t kBytesVerifiedInCall = 128 << 20;
constexpr absl::Duration kUnclaimedLife = absl::Hours(24);
// A transfer that gets no chunk for this long is dropped.
constexpr absl::Duration kIdleTransferLife = absl::Minutes(10);
// An idle transfer is dropped sooner if another upload needs its place. Clients retry for longer.
constexpr absl::Duration kContestedTransferLife = absl::Seconds(30);

bool IsSha256(std::string_view text) {
  static const LazyRE2 form = {"[0-9a-f]{64}"};
  return RE2::FullMatch(text, *form);
}

// Small files count as larger, which bounds their number too.
int64_t CostOf(std::optional<int64_t> size) {
  return size ? std::max<int64_t>(*size, 1'000'000) : 0;
}

// Clients retry on UNAVAILABLE, which would hide a lasting cause behind an upload that starts again
// and again. So only an outage keeps that code.
absl::Status AsUploadError(const absl::Status& status) {
  if (status.ok() || IsOutage(status)) return status;
  if (ErrnoOf(status) == ENOSPC || ErrnoOf(status) == EDQUOT) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the cluster's storage has no room for this file (", status.message(),
                     "); delete jobs, or free space there in another way"));
  }
  return absl::AbortedError(absl::StrCat("the file could not be stored: ", status.message()));
}

absl::Status RemoveUnfinishedUploads(FileSystem& files, const std::string& directory) {
  absl::Status status = files.RemoveDrafts({directory});
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> owners, ListIfExists(files, directory));
  for (const std::string& owner : owners) {
    const std::string folder = JoinPath(directory, owner);
    GM_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListIfExists(files, folder));
    for (const std::string& name : names) {
      // The drafts of version 0.1.0 have this suffix.
      if (name.ends_with(".draft")) status.Update(files.RemoveAll(JoinPath(folder, name)));
    }
  }
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Uploads>> Uploads::Open(FileSystem& files, std::string directory,
                                                       int64_t limit) {
  absl::Status removed = RemoveUnfinishedUploads(files, directory);
  if (IsOutage(removed)) return removed;
  LOG_IF(WARNING, !removed.ok()) << "unfinished uploads may remain: "
                                 << Printable(removed.message());
  std::unique_ptr<Uploads> self(new Uploads(files, std::move(directory), limit));
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> owners, ListIfExists(files, self->directory_));
  for (const std::string& owner : owners) {
    const std::string folder = JoinPath(self->directory_, owner);
    GM_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListIfExists(files, folder));
    for (const std::string& name : names) {
      if (!IsSha256(name)) continue;
      const auto file = files.Open(JoinPath(folder, name));
      const absl::StatusOr<int64_t> size = file.ok() ? (*file)->Size() : file.status();
      if (IsOutage(size.status())) return size.status();
      const absl::MutexLock lock(self->mutex_);
      Entry& entry = self->entries_[JoinPath(folder, name)];
      entry.owner = owner;
      entry.offered = absl::Now();
      // A file that cannot be read is damaged, and is replaced when a client offers it.
      self->SetSizes(entry, size.value_or(0), std::nullopt);
    }
  }
  return self;
}

absl::StatusOr<v1::UploadChunkResponse> Uploads::Add(const std::string& owner,
                                                     const v1::UploadChunkRequest& request) {
  GM_ASSIGN_OR_RETURN(const std::string path, PathOf(owner, request.sha256()));
  const int64_t bytes = std::ssize(request.data());
  if (bytes > kLargestChunk) {
    return BadInput("a piece has at most ", FormatCount(kLargestChunk), " bytes");
  }
  if (request.size() < 0 || request.offset() < 0 || request.offset() > request.size() - bytes) {
    return BadInput("the piece does not lie within the file's size");
  }
  std::unique_ptr<Transfer> transfer = Claim(path, owner);
  v1::UploadChunkResponse response;
  if (IsOfCompletedTransfer(path, request, transfer.get())) {
    Unclaim(path, std::move(transfer));
    response.set_is_complete(true);
    response.set_received(request.size());
    return response;
  }
  const absl::StatusOr<bool> is_complete = Advance(path, request, transfer);
  response.set_is_complete(is_complete.value_or(false));
  // A request that is at fault leaves the transfer as it was.
  if (is_complete.ok() ? *is_complete : !absl::IsInvalidArgument(is_complete.status())) {
    transfer.reset();
  }
  response.set_is_verifying(transfer != nullptr && transfer->verifies);
  if (!response.is_verifying()) {
    const absl::MutexLock lock(mutex_);
    entries_.at(path).was_completed = response.is_complete();
  }
  response.set_received(transfer != nullptr ? transfer->done : request.size());
  Unclaim(path, std::move(transfer));
  GM_RETURN_IF_ERROR(is_complete.status());
  return response;
}

absl::StatusOr<std::string> Uploads::PathOf(const std::string& owner,
                                            const std::string& sha256) const {
  if (!IsSha256(sha256)) {
    return BadInput("found ", Quoted(sha256),
                    ", but a SHA-256 is 64 digits of lower-case hexadecimal");
  }
  return JoinPath(JoinPath(directory_, owner), sha256);
}

absl::Status Uploads::CheckComplete(const v1::FileAccess& access) {
  const absl::MutexLock lock(mutex_);
  for (const auto& [name, path] : access.uploads()) {
    const auto found = entries_.find(path);
    // A resumed job inherits the uploads of the earlier one, and may not need one that is missing.
    if (found == entries_.end() && holders_.contains(path)) continue;
    if (found == entries_.end() || !found->second.stored || found->second.incoming) {
      return absl::FailedPreconditionError(
          absl::StrCat(name, " has not been uploaded, or not all of it"));
    }
    // This keeps a sweep from removing the file before Hold is called.
    found->second.offered = absl::Now();
  }
  return absl::OkStatus();
}

void Uploads::Hold(const v1::FileAccess& access) {
  const absl::MutexLock lock(mutex_);
  for (const auto& [name, path] : access.uploads()) {
    ++holders_[path];
    if (const auto found = entries_.find(path); found != entries_.end()) {
      found->second.offered = absl::InfinitePast();
    }
  }
}

void Uploads::Release(const v1::FileAccess& access) {
  const absl::MutexLock lock(mutex_);
  for (const auto& [name, path] : access.uploads()) {
    if (--holders_[path] <= 0) holders_.erase(path);
  }
}

void Uploads::Sweep(absl::Time now) {
  DropTransfers(directory_, now - kIdleTransferLife);
  for (std::string path;;) {
    absl::ReleasableMutexLock lock(mutex_);
    const auto stale = std::find_if(entries_.upper_bound(path), entries_.end(),
                                    [&](const auto& each) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
                                      return each.second.offered < now - kUnclaimedLife &&
                                             each.second.transfer == nullptr &&
                                             !holders_.contains(each.first) &&
                                             !claimed_.contains(each.first);
                                    });
    if (stale == entries_.end()) return;
    claimed_.insert(path = stale->first);
    Entry& entry = stale->second;
    const std::optional<int64_t> stored = entry.stored;
    // From here on, no job can be submitted with the file.
    SetSizes(entry, std::nullopt, std::nullopt);
    lock.Release();
    const absl::Status removed = files_.RemoveAll(path);
    if (!removed.ok()) {
      const absl::MutexLock again(mutex_);
      SetSizes(entry, stored, std::nullopt);
    }
    Unclaim(path, nullptr);
    if (IsOutage(removed)) return;
  }
}

std::unique_ptr<Uploads::Transfer> Uploads::Claim(const std::string& path,
                                                  const std::string& owner) {
  const auto is_free = [&]()
                           ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !claimed_.contains(path); };
  const absl::MutexLock lock(mutex_, absl::Condition(&is_free));
  claimed_.insert(path);
  Entry& entry = entries_[path];
  entry.owner = owner;
  entry.offered = absl::Now();
  return std::move(entry.transfer);
}

void Uploads::Unclaim(const std::string& path, std::unique_ptr<Transfer> transfer) {
  const absl::MutexLock lock(mutex_);
  claimed_.erase(path);
  Entry& entry = entries_.at(path);
  entry.last_chunk = absl::Now();
  entry.transfer = std::move(transfer);
  if (entry.transfer != nullptr) return;
  being_written_.erase(path);
  SetSizes(entry, entry.stored, std::nullopt);
  if (!entry.stored) entries_.erase(path);
}

bool Uploads::IsOfCompletedTransfer(const std::string& path, const v1::UploadChunkRequest& request,
                                    const Transfer* transfer) {
  const absl::MutexLock lock(mutex_);
  const Entry& entry = entries_.at(path);
  return entry.was_completed && entry.stored == request.size() &&
         request.offset() > (transfer == nullptr ? 0 : transfer->done);
}

absl::StatusOr<bool> Uploads::Advance(const std::string& path,
                                      const v1::UploadChunkRequest& request,
                                      std::unique_ptr<Transfer>& transfer) {
  if (transfer == nullptr) {
    const absl::MutexLock lock(mutex_);
    const bool is_stored = entries_.at(path).stored.has_value();
    transfer = std::make_unique<Transfer>(Transfer{.size = request.size(), .verifies = is_stored});
  }
  if (transfer->size != request.size()) {
    return BadInput("the file with that SHA-256 has ", Counted(transfer->size, "byte"));
  }
  if (transfer->verifies) {
    absl::StatusOr<bool> is_verified = Verify(path, *transfer);
    if (is_verified.ok() || IsOutage(is_verified.status())) return is_verified;
    LOG(WARNING) << "an upload will be replaced: " << Printable(is_verified.status().message());
    *transfer = Transfer{.size = request.size()};
  }
  const bool is_next =
      request.offset() == transfer->done && (!request.data().empty() || request.size() == 0);
  if (transfer->writer == nullptr) {
    // Only the owner's own transfers take from the quota.
    GM_RETURN_IF_ERROR(WithRoomIn(ParentOf(path), [&] { return Reserve(path, request.size()); }));
    GM_RETURN_IF_ERROR(WithRoomIn(directory_, [&] {
      GM_RETURN_IF_ERROR(CheckRoom(path, request.size()));
      return is_next ? BeginWriting(path, *transfer) : absl::OkStatus();
    }));
  }
  if (!is_next) return false;
  return Write(path, request.data(), *transfer);
}

absl::Status Uploads::Reserve(const std::string& path, int64_t size) {
  const absl::MutexLock lock(mutex_);
  Entry& entry = entries_.at(path);
  const int64_t used = used_by_owner_[entry.owner];
  const int64_t more = CostOf(size) - CostOf(std::max(entry.stored, entry.incoming));
  if (more > 0 && more > limit_ - used) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the uploads of ", entry.owner, " take ", FormatBytes(used), ", so ", FormatBytes(more),
        " more would pass the limit of ", FormatBytes(limit_),
        "; delete jobs to free theirs, or wait a day for the uploads that no job uses to "
        "expire"));
  }
  SetSizes(entry, entry.stored, size);
  return absl::OkStatus();
}

absl::Status Uploads::CheckRoom(const std::string& path, int64_t size) {
  // Before an owner's first upload, the storage's own folder stands for the disk.
  GM_ASSIGN_OR_RETURN(const bool has_folder, files_.Exists(ParentOf(path)));
  return AsUploadError(files_.CheckRoom(ParentOf(has_folder ? path : directory_), size));
}

absl::Status Uploads::BeginWriting(const std::string& path, Transfer& transfer) {
  {
    const absl::MutexLock lock(mutex_);
    being_written_.erase(path);
    const auto own = std::ranges::count(being_written_, ParentOf(path), ParentOf);
    if (own >= kMostWritersOfOwner || std::ssize(being_written_) >= kMostWriters) {
      return absl::UnavailableError("too many uploads are under way at once; try again");
    }
    being_written_.insert(path);
  }
  absl::StatusOr<std::unique_ptr<Writer>> writer = files_.Create(path, transfer.size);
  if (!writer.ok()) return AsUploadError(writer.status());
  transfer.writer = *std::move(writer);
  return absl::OkStatus();
}

absl::StatusOr<bool> Uploads::Write(const std::string& path, std::string_view data,
                                    Transfer& transfer) {
  GM_RETURN_IF_ERROR(AsUploadError(transfer.writer->Append(data)));
  transfer.digest.Add(data);
  transfer.done += std::ssize(data);
  if (transfer.done < transfer.size) return false;
  if (transfer.digest.Finish() != FileName(path)) {
    return absl::DataLossError(
        "what has arrived does not have that SHA-256; the file may have changed meanwhile");
  }
  GM_RETURN_IF_ERROR(AsUploadError(transfer.writer->Commit()));
  const absl::MutexLock lock(mutex_);
  SetSizes(entries_.at(path), transfer.size, std::nullopt);
  return true;
}

absl::StatusOr<bool> Uploads::Verify(const std::string& path, Transfer& transfer) {
  GM_ASSIGN_OR_RETURN(const auto file, files_.Open(path));
  GM_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  if (size != transfer.size) {
    return absl::DataLossError(
        absl::StrCat(path, " has ", Counted(size, "byte"), " instead of ", transfer.size));
  }
  const int64_t end = std::min(size, transfer.done + kBytesVerifiedInCall);
  for (std::string piece; transfer.done < end; transfer.done += std::ssize(piece)) {
    piece.resize(std::min(kLargestChunk, end - transfer.done));
    GM_ASSIGN_OR_RETURN(const int64_t count, file->ReadAt(transfer.done, piece));
    transfer.digest.Add(std::string_view(piece).substr(0, count));
  }
  if (end < size) return false;
  if (transfer.digest.Finish() == FileName(path)) return true;
  return absl::DataLossError(path + " does not have its SHA-256");
}

bool Uploads::DropTransfers(const std::string& folder, absl::Time oldest) {
  std::map<std::string, std::unique_ptr<Transfer>> idle;
  {
    const absl::MutexLock lock(mutex_);
    for (auto& [path, entry] : entries_) {
      if (entry.transfer == nullptr || entry.last_chunk >= oldest || !IsInside(path, folder)) {
        continue;
      }
      entry.was_completed = false;
      claimed_.insert(path);
      idle[path] = std::move(entry.transfer);
    }
  }
  for (auto& [path, transfer] : idle) {
    // This waits for the storage to remove the draft.
    transfer.reset();
    Unclaim(path, nullptr);
  }
  return !idle.empty();
}

absl::Status Uploads::WithRoomIn(const std::string& folder,
                                 absl::FunctionRef<absl::Status()> claim) {
  absl::Status status = claim();
  if (status.ok() || !DropTransfers(folder, absl::Now() - kContestedTransferLife)) return status;
  return claim();
}

void Uploads::SetSizes(Entry& entry, std::optional<int64_t> stored,
                       std::optional<int64_t> incoming) {
  // A file that replaces a damaged one takes over its part of the quota.
  used_by_owner_[entry.owner] +=
      CostOf(std::max(stored, incoming)) - CostOf(std::max(entry.stored, entry.incoming));
  entry.stored = stored;
  entry.incoming = incoming;
}

}  // namespace gradmesh::coordinator
