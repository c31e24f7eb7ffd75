#include "worker/data/cache.h"

#include <algorithm>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "re2/re2.h"

namespace gradmesh::data {
namespace {

constexpr std::string_view kDraft = ".draft-";
// This file holds the time of the last use, since not every file system keeps reliable times.
constexpr std::string_view kUsed = "used";

// A folder is safe for this long after its last use. That covers the wait between preparing and
// training, and the intervals at which a draft is marked.
constexpr absl::Duration kGrace = absl::Hours(1);
constexpr absl::Duration kLifetime = absl::Hours(30 * 24);

std::string DraftOf(const std::string& folder) {
  return absl::StrCat(folder, kDraft, std::random_device()());
}

std::vector<std::string> NamesIn(FileSystem& files, const std::string& folder) {
  return files.List(folder).value_or(std::vector<std::string>());
}

}  // namespace

absl::Status Cache::Fill(const std::string& key,
                         absl::FunctionRef<absl::Status(const std::string&)> fill) const {
  const std::string folder = FolderOf(key);
  const std::string draft = DraftOf(folder);
  const absl::Cleanup remove_draft = [&] { files_.RemoveAll(draft).IgnoreError(); };
  absl::Status status = [&] {
    GM_RETURN_IF_ERROR(files_.MakeDirectories(draft));
    MarkUsed(draft);
    GM_RETURN_IF_ERROR(fill(draft));
    GM_RETURN_IF_ERROR(files_.SyncDirectory(draft));
    return files_.Move(draft, folder);
  }();
  if (!files_.Exists(folder).value_or(false)) return status;
  // Any other draft of this key is from a killed job, or from one that no longer needs it.
  for (const std::string& name : NamesIn(files_, options_.cache_directory())) {
    if (name.starts_with(absl::StrCat(key, kDraft))) Remove(FolderOf(name));
  }
  return absl::OkStatus();
}

void Cache::MarkUsed(const std::string& folder) const {
  // The time is overwritten in place at a fixed length, so that a reader never finds it empty.
  const auto file = files_.Edit(JoinPath(folder, kUsed));
  if (!file.ok()) return;
  (*file)->WriteAt(0, absl::StrFormat("%020d", absl::ToUnixSeconds(absl::Now()))).IgnoreError();
}

void Cache::Remove(const std::string& folder) const {
  const std::string doomed =
      DraftOf(FolderOf(FileName(folder).substr(0, FileName(folder).find('.'))));
  if (files_.Move(folder, doomed).ok()) files_.RemoveAll(doomed).IgnoreError();
}

void Cache::Evict() const {
  // The cache's folder may also hold files that are not ours.
  static const LazyRE2 ours = {R"([0-9a-f]{32}(\.draft-\d+)?)"};
  std::vector<std::pair<absl::Time, std::string>> folders;
  for (const std::string& name : NamesIn(files_, options_.cache_directory())) {
    if (RE2::FullMatch(name, *ours)) folders.emplace_back(LastUse(FolderOf(name)), FolderOf(name));
  }
  std::ranges::sort(folders, std::greater());
  int64_t kept = 0;
  for (const auto& [last_use, folder] : folders) {
    const absl::Duration age = absl::Now() - last_use;
    const int64_t bytes = BytesIn(folder);
    const bool is_unwanted = FileName(folder).find(kDraft) != std::string::npos ||
                             age > kLifetime || kept + bytes > options_.cache_limit();
    if (is_unwanted && age > kGrace && std::ranges::count(options_.in_use(), folder) == 0) {
      Remove(folder);
    } else {
      kept += bytes;
    }
  }
}

absl::Time Cache::LastUse(const std::string& folder) const {
  int64_t seconds = 0;
  if (absl::SimpleAtoi(ReadFile(files_, JoinPath(folder, kUsed), 100).value_or(""), &seconds)) {
    return absl::FromUnixSeconds(seconds);
  }
  MarkUsed(folder);
  return absl::Now();
}

int64_t Cache::BytesIn(const std::string& folder) const {
  int64_t bytes = 0;
  for (const std::string& name : NamesIn(files_, folder)) {
    const auto file = files_.Open(JoinPath(folder, name));
    if (file.ok()) bytes += (*file)->Size().value_or(0);
  }
  return bytes;
}

}  // namespace gradmesh::data
