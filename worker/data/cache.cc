#include "worker/data/cache.h"

#include <algorithm>
#include <random>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/job/prepared_manifest.h"
#include "re2/re2.h"

namespace gradmesh::data {
namespace {

// This file holds the time of the last use, since not every file system keeps reliable times.
constexpr std::string_view kUsed = "used";

// A folder is safe for this long after its last use. That covers the wait between preparing and
// training, and the intervals at which a draft is marked.
constexpr absl::Duration kGrace = absl::Hours(1);
constexpr absl::Duration kMarkInterval = absl::Minutes(1);
constexpr absl::Duration kLifetime = absl::Hours(30 * 24);

absl::Status CheckAllFiles(FileSystem& files, const std::string& folder,
                           const v1::PreparedManifest& manifest) {
  constexpr int64_t kPieceBytes = 16 * kPreparedBlockBytes;
  std::string piece;
  for (const auto& [name, listed] : manifest.files()) {
    const std::string path = JoinPath(folder, name);
    GM_ASSIGN_OR_RETURN(const auto file, OpenPreparedFile(files, path, listed));
    for (int64_t offset = 0; offset < listed.bytes(); offset += kPieceBytes) {
      piece.resize(std::min(kPieceBytes, listed.bytes() - offset));
      GM_RETURN_IF_ERROR(ReadPreparedBlocks(*file, path, listed, offset, piece));
    }
  }
  return absl::OkStatus();
}

v1::DataSummary SummaryAt(const std::string& folder, const v1::PreparedManifest& manifest) {
  v1::DataSummary summary = manifest.summary();
  summary.set_directory(folder);
  return summary;
}

}  // namespace

absl::StatusOr<v1::DataSummary> Cache::Get(const std::string& key, Filler fill) const {
  GM_ASSIGN_OR_RETURN(const Search before, Find(key));
  // Evicting before a fill makes room for the new data.
  Evict(before.whole ? before.whole->directory() : "");
  if (before.whole) return *before.whole;

  std::random_device random;
  const std::string folder =
      JoinPath(options_.cache_directory(), absl::StrFormat("%s-%08x%08x", key, random(), random()));
  absl::StatusOr<v1::DataSummary> own = Fill(folder, fill);
  if (!own.ok()) Remove(folder);
  // The first job to commit removes the key's other drafts, whose jobs are dead or can use its
  // entry. Their fills may then fail, or commit a part. So each job looks again after its fill, and
  // prefers another's entry to its own. Its own stays, since the other job may have chosen it.
  const absl::StatusOr<Search> after = Find(key, folder);
  if (!after.ok()) return own;
  if (after->whole) return *after->whole;
  if (!own.ok()) return own;
  for (const std::string& other : after->broken) Remove(other);
  Evict(folder);
  return own;
}

absl::StatusOr<Cache::Search> Cache::Find(const std::string& key, const std::string& own) const {
  GM_ASSIGN_OR_RETURN(const auto names, ListIfExists(files_, options_.cache_directory()));
  Search search;
  for (const std::string& name : names) {
    const std::string folder = JoinPath(options_.cache_directory(), name);
    if (!name.starts_with(key + "-") || folder == own) continue;
    const absl::StatusOr<v1::PreparedManifest> manifest = ReadPreparedManifest(files_, folder);
    absl::Status status = manifest.status();
    if (manifest.ok()) {
      MarkUsed(folder);
      status = CheckAllFiles(files_, folder, *manifest);
    }
    if (status.ok()) {
      search.whole = SummaryAt(folder, *manifest);
      break;
    }
    if (IsOutage(status)) return status;
    // An entry that only this process cannot read, as for lack of descriptors, is left alone.
    if (!absl::IsDataLoss(status)) continue;
    search.broken.push_back(folder);
    if (!manifest.ok()) continue;
    ABSL_LOG(WARNING) << status.message();
    Remove(folder);
  }
  return search;
}

absl::StatusOr<v1::DataSummary> Cache::Fill(const std::string& folder, Filler fill) const {
  GM_RETURN_IF_ERROR(files_.MakeDirectories(folder));
  MarkUsed(folder);
  absl::Notification done;
  const std::jthread marker([&] {
    while (!done.WaitForNotificationWithTimeout(kMarkInterval)) MarkUsed(folder);
  });
  const absl::Cleanup stop_marking = [&] { done.Notify(); };
  GM_ASSIGN_OR_RETURN(const v1::PreparedManifest manifest, fill(folder));
  GM_RETURN_IF_ERROR(files_.SyncDirectory(folder));
  GM_RETURN_IF_ERROR(WritePreparedManifest(files_, folder, manifest));
  return SummaryAt(folder, manifest);
}

void Cache::MarkUsed(const std::string& folder) const {
  WriteFile(files_, JoinPath(folder, kUsed), absl::StrCat(absl::ToUnixSeconds(absl::Now())))
      .IgnoreError();
}

void Cache::Remove(const std::string& folder) const {
  // The manifest goes first, so that a removal that breaks off leaves a draft.
  if (!files_.RemoveAll(JoinPath(folder, kPreparedManifest)).ok()) return;
  // Unfinished uploads are in no listing, and only the rest of their folder leads to them.
  if (IsUrl(folder) && IsOutage(files_.RemoveDrafts({folder}))) return;
  files_.RemoveAll(folder).IgnoreError();
}

void Cache::Evict(const std::string& own) const {
  // The cache's folder may also hold files that are not ours. Folders of the format's version 2
  // have the other two forms of name.
  static const LazyRE2 ours = {R"([0-9a-f]{32}(-[0-9a-f]{16}|\.draft-\d+)?)"};
  const auto names = files_.List(options_.cache_directory());
  if (!names.ok()) return;
  std::vector<std::pair<absl::Time, std::string>> folders;
  for (const std::string& name : *names) {
    const std::string folder = JoinPath(options_.cache_directory(), name);
    if (RE2::FullMatch(name, *ours)) folders.emplace_back(LastUse(folder), folder);
  }
  std::ranges::sort(folders, std::greater());
  int64_t kept = 0;
  for (const auto& [last_use, folder] : folders) {
    const absl::Duration age = absl::Now() - last_use;
    const absl::StatusOr<v1::PreparedManifest> manifest = ReadPreparedManifest(files_, folder);
    if (!manifest.ok() && !absl::IsDataLoss(manifest.status())) continue;
    int64_t bytes = 0;
    if (manifest.ok()) {
      for (const auto& [name, file] : manifest->files()) bytes += file.bytes();
    }
    const bool is_unwanted =
        !manifest.ok() || age > kLifetime || kept + bytes > options_.cache_limit();
    const bool is_in_use = folder == own || std::ranges::count(options_.in_use(), folder) > 0;
    if (is_unwanted && age > kGrace && !is_in_use) {
      Remove(folder);
    } else {
      kept += bytes;
    }
  }
}

absl::Time Cache::LastUse(const std::string& folder) const {
  const absl::StatusOr<std::string> text = ReadFile(files_, JoinPath(folder, kUsed), 100);
  int64_t seconds = 0;
  if (text.ok() && absl::SimpleAtoi(*text, &seconds)) return absl::FromUnixSeconds(seconds);
  if (!IsOutage(text.status())) MarkUsed(folder);
  return absl::Now();
}

}  // namespace gradmesh::data
