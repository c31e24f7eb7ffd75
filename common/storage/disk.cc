#include "common/storage/disk.h"

#include <random>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/base/status.h"
#include "re2/re2.h"

namespace gradmesh {
namespace {

// A file up to this size may use the space that CheckRoom keeps free, and a larger one asks for
// room again after each such amount.
constexpr int64_t kSmallFileBytes = 256 << 10;
// A file is synced now and then, so that Commit never waits for all of a large one.
constexpr int64_t kBytesBetweenSyncs = 256 << 20;

// Returns the start of the names of a file's drafts. A long name is cut to leave room for the rest.
std::string DraftPrefixOf(const std::string& path) {
  return FileName(path).substr(0, 200) + ".draft-";
}

class DraftWriter final : public Writer {
 public:
  DraftWriter(FileSystem& files, std::string path) : files_(files), path_(std::move(path)) {
    std::random_device random;
    draft_ = JoinPath(ParentOf(path_),
                      absl::StrFormat("%s%08x%08x", DraftPrefixOf(path_), random(), random()));
  }
  DraftWriter(const DraftWriter&) = delete;
  DraftWriter& operator=(const DraftWriter&) = delete;
  ~DraftWriter() override {
    file_.reset();
    if (!is_in_place_) files_.RemoveAll(draft_).IgnoreError();
  }

  absl::Status Begin() {
    absl::StatusOr<std::unique_ptr<MutableFile>> file = files_.Edit(draft_);
    if (!file.ok()) return AboutFile(file.status());
    file_ = *std::move(file);
    return absl::OkStatus();
  }

  absl::Status Append(std::string_view bytes) override {
    const int64_t end = size_ + std::ssize(bytes);
    if (end / kSmallFileBytes > size_ / kSmallFileBytes) {
      GM_RETURN_IF_ERROR(files_.CheckRoom(ParentOf(path_), std::ssize(bytes)));
    }
    GM_RETURN_IF_ERROR(AboutFile(file_->WriteAt(size_, bytes)));
    const bool is_sync_due = end / kBytesBetweenSyncs > size_ / kBytesBetweenSyncs;
    size_ = end;
    return is_sync_due ? AboutFile(file_->Sync()) : absl::OkStatus();
  }

  absl::Status RewriteStart(std::string_view bytes) override {
    return AboutFile(file_->WriteAt(0, bytes));
  }

  absl::Status Commit() override {
    GM_RETURN_IF_ERROR(AboutFile(file_->Sync()));
    file_.reset();
    const absl::Status moved = files_.Move(draft_, path_);
    if (absl::IsNotFound(moved)) {
      return absl::UnavailableError("cannot write " + path_ + ": it was removed or unmounted");
    }
    GM_RETURN_IF_ERROR(moved);
    is_in_place_ = true;
    return files_.SyncDirectory(ParentOf(path_));
  }

 private:
  // An error names the file and not its draft, so that the same fault gives the same message.
  absl::Status AboutFile(const absl::Status& status) const {
    return WithMessage(status, absl::StrReplaceAll(status.message(), {{draft_, path_}}));
  }

  FileSystem& files_;
  const std::string path_;
  std::string draft_;
  std::unique_ptr<MutableFile> file_;
  int64_t size_ = 0;
  bool is_in_place_ = false;
};

}  // namespace

bool IsDraftName(std::string_view name) {
  static const LazyRE2 ending = {R"(\.draft-[0-9a-f]{16}$)"};
  return RE2::PartialMatch(name, *ending);
}

absl::StatusOr<std::unique_ptr<Writer>> Disk::Create(const std::string& path,
                                                     int64_t expected_bytes) {
  GM_RETURN_IF_ERROR(MakeDurably(ParentOf(path)));
  if (expected_bytes > kSmallFileBytes) {
    GM_RETURN_IF_ERROR(CheckRoom(ParentOf(path), expected_bytes));
  }
  auto writer = std::make_unique<DraftWriter>(*this, path);
  GM_RETURN_IF_ERROR(writer->Begin());
  return writer;
}

absl::Status Disk::RemoveDrafts(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    GM_ASSIGN_OR_RETURN(const auto siblings, ListIfExists(*this, ParentOf(path)));
    for (const std::string& name : siblings) {
      if (!IsDraftName(name) || !name.starts_with(DraftPrefixOf(path))) continue;
      GM_RETURN_IF_ERROR(RemoveAll(JoinPath(ParentOf(path), name)));
    }
    GM_RETURN_IF_ERROR(RemoveDraftsIn(path));
  }
  return absl::OkStatus();
}

absl::Status Disk::MakeDurably(const std::string& directory) {
  GM_ASSIGN_OR_RETURN(const bool exists, Exists(directory));
  if (exists || ParentOf(directory) == directory) return absl::OkStatus();
  GM_RETURN_IF_ERROR(MakeDurably(ParentOf(directory)));
  GM_RETURN_IF_ERROR(MakeDirectories(directory));
  return SyncDirectory(ParentOf(directory));
}

absl::Status Disk::RemoveDraftsIn(const std::string& directory) {
  GM_ASSIGN_OR_RETURN(const auto names, ListIfExists(*this, directory));
  for (const std::string& name : names) {
    const std::string path = JoinPath(directory, name);
    GM_RETURN_IF_ERROR(IsDraftName(name) ? RemoveAll(path) : RemoveDraftsIn(path));
  }
  return absl::OkStatus();
}

}  // namespace gradmesh
