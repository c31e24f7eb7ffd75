#include "worker/data/input_files.h"

#include "common/base/status.h"
#include "worker/data/hash.h"

namespace gradmesh::data {

class InputFiles::WatchedFile final : public File {
 public:
  WatchedFile(InputFiles& owner, std::string path, std::unique_ptr<File> file)
      : owner_(owner), path_(std::move(path)), file_(std::move(file)) {}

  absl::StatusOr<int64_t> Size() const override { return Watched(file_->Size()); }
  absl::StatusOr<int64_t> ReadAt(int64_t offset, std::span<char> buffer) const override {
    // A damaged file may send its reader to such an offset, which is no fault of the storage.
    if (offset < 0 || offset > INT64_MAX - std::ssize(buffer)) return file_->ReadAt(offset, buffer);
    return Watched(file_->ReadAt(offset, buffer));
  }
  absl::StatusOr<std::shared_ptr<const std::string_view>> Map() const override {
    return Watched(file_->Map());
  }
  std::string Location() const override { return file_->Location(); }

 private:
  template <typename T>
  absl::StatusOr<T> Watched(absl::StatusOr<T> result) const {
    if (result.ok()) return result;
    // These are the errors of an object that has been replaced or removed since it was opened.
    const bool has_changed = IsUrl(path_) && (absl::IsFailedPrecondition(result.status()) ||
                                              absl::IsNotFound(result.status()));
    owner_.Record(
        has_changed
            ? BadField("data", path_, " changed while it was being read; wait until it is complete")
            : result.status());
    return result;
  }

  InputFiles& owner_;
  const std::string path_;
  const std::unique_ptr<File> file_;
};

absl::StatusOr<std::unique_ptr<File>> InputFiles::Open(const std::string& path) {
  const auto download = downloads_.find(path);
  const bool is_copy = download != downloads_.end();
  const std::string& source = is_copy ? download->second.path : path;
  absl::StatusOr<std::unique_ptr<File>> file = ForwardingFileSystem::Open(source);
  if (file.ok()) return std::make_unique<WatchedFile>(*this, source, *std::move(file));
  // INVALID_ARGUMENT means a damaged upload, which must not pass for a bad row.
  if (is_copy || IsOutage(file.status()) || absl::IsInvalidArgument(file.status())) {
    Record(file.status());
  }
  return file;
}

absl::Status InputFiles::CheckRoom(const std::string& directory, int64_t bytes) {
  constexpr int64_t kBytesAhead = 4 << 20;
  if (known_room_ < bytes && ForwardingFileSystem::CheckRoom(directory, bytes + kBytesAhead).ok()) {
    known_room_ = bytes + kBytesAhead;
  }
  if (known_room_ < bytes) return ForwardingFileSystem::CheckRoom(directory, bytes);
  known_room_ -= bytes;
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFiles::Scratch() {
  if (scratch_ == nullptr) {
    GM_ASSIGN_OR_RETURN(scratch_, ScratchFolder::Make(scratch_parent_));
  }
  return scratch_->path();
}

absl::StatusOr<std::string> InputFiles::Digest(const std::string& path) {
  if (downloads_.contains(path)) return downloads_.at(path).digest;
  GM_ASSIGN_OR_RETURN(const auto file, AsBadInput(Open(path)));
  GM_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  FileSystem& disk = LocalFileSystem();
  std::string copy_path;
  std::unique_ptr<MutableFile> copy;
  // An upload has the path that it came from, but may lie in an object store.
  if (IsUrl(file->Location())) {
    GM_ASSIGN_OR_RETURN(const std::string scratch, Scratch());
    // The columns come first, so the copies leave four times their own size free.
    if (disk.CheckRoom(scratch, size + 4 * (downloaded_bytes_ + size)).ok()) {
      copy_path = JoinPath(scratch, absl::StrCat("input-", downloads_.size()));
      GM_ASSIGN_OR_RETURN(copy, disk.Edit(copy_path));
    }
  }
  Fingerprint fingerprint;
  absl::Status copied;
  int64_t offset = 0;
  GM_RETURN_IF_ERROR(ForEachPiece(*file, [&](std::string_view piece) {
    fingerprint.Add(piece);
    if (copy == nullptr || !copied.ok()) return;
    copied = disk.CheckRoom(scratch_->path(), std::ssize(piece));
    if (copied.ok()) copied = copy->WriteAt(offset, piece);
    offset += std::ssize(piece);
  }));
  if (!copied.ok()) {
    GM_RETURN_IF_ERROR(disk.RemoveAll(copy_path));
  } else if (copy != nullptr) {
    downloads_[path] = {copy_path, fingerprint.Finish()};
    downloaded_bytes_ += size;
  }
  return fingerprint.Finish();
}

absl::Status InputFiles::Explain(const absl::Status& status) const {
  const absl::MutexLock lock(mutex_);
  return first_error_.ok() ? status : first_error_;
}

absl::Status InputFiles::Forward(std::span<const std::string> paths, Access /*access*/, Call call) {
  const bool is_scratch = scratch_ != nullptr && IsInside(NormalPath(paths[0]), scratch_->path());
  return call(is_scratch ? LocalFileSystem() : files_);
}

void InputFiles::Record(const absl::Status& status) {
  const absl::MutexLock lock(mutex_);
  first_error_.Update(status);
}

}  // namespace gradmesh::data
