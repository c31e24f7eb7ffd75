#include "coordinator/persistence/uploads.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "re2/re2.h"

namespace gradmesh::coordinator {
namespace {

constexpr int64_t kLargestChunk = 2 << 20;
constexpr absl::Duration kUnclaimedLife = absl::Hours(24);

// Small files count as larger, which bounds their number too.
int64_t CostOf(int64_t size) { return std::max<int64_t>(size, 1'000'000); }

std::string PartialFileOf(const std::string& path) { return path + ".draft"; }
}  // namespace

absl::StatusOr<std::unique_ptr<Uploads>> Uploads::Open(FileSystem& files, std::string directory,
                                                       int64_t limit) {
  std::unique_ptr<Uploads> self(new Uploads(files, std::move(directory), limit));
  const absl::MutexLock lock(self->mutex_);
  GM_ASSIGN_OR_RETURN(const std::vector<std::string> owners, ListIfExists(files, self->directory_));
  for (const std::string& owner : owners) {
    const std::string folder = JoinPath(self->directory_, owner);
    for (const std::string& name : files.List(folder).value_or(std::vector<std::string>())) {
      const std::string path = JoinPath(folder, name);
      if (name.ends_with(PartialFileOf(""))) {
        GM_RETURN_IF_ERROR(files.RemoveAll(path));
        continue;
      }
      GM_ASSIGN_OR_RETURN(const auto file, files.Open(path));
      GM_ASSIGN_OR_RETURN(const int64_t size, file->Size());
      self->entries_[path] = {owner, size, absl::Now()};
      self->used_[owner] += CostOf(size);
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
  GM_ASSIGN_OR_RETURN(const std::shared_ptr<Transfer> transfer, Offer(path, owner, request.size()));
  v1::UploadChunkResponse response;
  response.set_received(request.size());
  response.set_is_complete(true);
  if (transfer == nullptr) return response;

  const absl::MutexLock lock(transfer->mutex);
  if (!transfer->result && request.offset() == transfer->received &&
      (bytes > 0 || request.size() == 0)) {
    GM_RETURN_IF_ERROR(files_.MakeDirectories(ParentOf(path)));
    GM_ASSIGN_OR_RETURN(const auto file, files_.Edit(PartialFileOf(path)));
    GM_RETURN_IF_ERROR(file->WriteAt(request.offset(), request.data()));
    // The file is synced now and then, so that no single call waits for all of a large one.
    constexpr int64_t kSyncedBytes = 256 << 20;
    const int64_t end = request.offset() + bytes;
    if (end == request.size() || end % kSyncedBytes < bytes) GM_RETURN_IF_ERROR(file->Sync());
    transfer->digest.Add(request.data());
    transfer->received = end;
    if (end == request.size()) transfer->result = Publish(path, transfer->digest.Finish());
  }
  GM_RETURN_IF_ERROR(transfer->result.value_or(absl::OkStatus()));
  response.set_received(transfer->received);
  response.set_is_complete(transfer->result.has_value());
  return response;
}

absl::StatusOr<std::string> Uploads::PathOf(const std::string& owner,
                                            const std::string& sha256) const {
  static const LazyRE2 form = {"[0-9a-f]{64}"};
  if (!RE2::FullMatch(sha256, *form)) {
    return BadInput("found ", Quoted(sha256),
                    ", but a SHA-256 is 64 digits of lower-case hexadecimal");
  }
  return JoinPath(JoinPath(directory_, owner), sha256);
}

absl::Status Uploads::CheckComplete(const v1::FileAccess& access) {
  const absl::MutexLock lock(mutex_);
  for (const auto& [name, path] : access.uploads()) {
    const auto found = entries_.find(path);
    if (found == entries_.end() || found->second.transfer != nullptr) {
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
    if (const auto found = entries_.find(path); found != entries_.end()) {
      ++found->second.holders;
      found->second.offered = absl::InfinitePast();
    }
  }
}

void Uploads::Release(const v1::FileAccess& access) {
  const absl::MutexLock lock(mutex_);
  for (const auto& [name, path] : access.uploads()) {
    if (const auto found = entries_.find(path); found != entries_.end()) --found->second.holders;
  }
}

void Uploads::Sweep() {
  const absl::Time oldest = absl::Now() - kUnclaimedLife;
  const auto is_stale = [&](const auto& entry) {
    return entry.second.holders == 0 && entry.second.offered < oldest;
  };
  // Files are removed one at a time, so that other callers get the lock in between.
  for (std::string last;;) {
    const absl::MutexLock lock(mutex_);
    const auto stale = std::find_if(entries_.upper_bound(last), entries_.end(), is_stale);
    if (stale == entries_.end()) return;
    Remove(last = stale->first);
  }
}

absl::StatusOr<std::shared_ptr<Uploads::Transfer>> Uploads::Offer(const std::string& path,
                                                                  const std::string& owner,
                                                                  int64_t size) {
  const absl::MutexLock lock(mutex_);
  if (!entries_.contains(path)) {
    if (CostOf(size) > limit_ - used_[owner]) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the uploads of ", owner, " take ", FormatBytes(used_[owner]), ", so ",
          FormatBytes(CostOf(size)), " more would pass the limit of ", FormatBytes(limit_),
          "; delete jobs to free theirs, or wait a day for the uploads that no job uses to "
          "expire"));
    }
    used_[owner] += CostOf(size);
    entries_[path] = {.owner = owner, .size = size, .transfer = std::make_shared<Transfer>()};
  }
  Entry& entry = entries_.at(path);
  if (entry.size != size) {
    return BadInput("the file with that SHA-256 has ", Counted(entry.size, "byte"));
  }
  entry.offered = absl::Now();
  return entry.transfer;
}

absl::Status Uploads::Publish(const std::string& path, const std::string& sha256) {
  absl::Status status =
      sha256 == FileName(path)
          ? files_.Move(PartialFileOf(path), path)
          : absl::DataLossError(
                "what has arrived does not have that SHA-256; the file may have changed meanwhile");
  if (status.ok()) status = files_.SyncDirectory(ParentOf(path));
  const absl::MutexLock lock(mutex_);
  if (status.ok()) {
    entries_.at(path).transfer.reset();
  } else {
    Remove(path);
  }
  return status;
}

void Uploads::Remove(const std::string& path) {
  for (const std::string& each : {path, PartialFileOf(path)}) files_.RemoveAll(each).IgnoreError();
  const Entry entry = std::move(entries_.extract(path).mapped());
  used_[entry.owner] -= CostOf(entry.size);
}

}  // namespace gradmesh::coordinator
