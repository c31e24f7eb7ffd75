#include "common/job/job_file_system.h"

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "common/base/status.h"
#include "common/job/path_tree.h"
#include "common/storage/forwarding_file_system.h"

namespace gradmesh {
namespace {

using Folders = google::protobuf::RepeatedPtrField<std::string>;

// Returns the length of the longest folder that contains the path, or -1 if none does.
int64_t Innermost(const Folders& folders, std::string_view path) {
  int64_t longest = -1;
  for (const std::string& folder : folders) {
    if (IsInside(path, folder)) longest = std::max(longest, std::ssize(JoinPath(folder, "")));
  }
  return longest;
}

// Returns the path with its links followed, or an empty string if they cannot be.
std::string Resolved(const std::string& path, std::error_code& error) {
  if (IsUrl(path)) return NormalPath(path);
  return std::filesystem::weakly_canonical(path, error);
}

std::string WithStartResolved(const std::string& path, size_t length) {
  if (IsUrl(path)) return NormalPath(path);
  std::error_code error;
  const std::string start = Resolved(path.substr(0, length), error);
  if (start.empty()) return path;
  return length >= path.size() ? start : JoinPath(start, path.substr(length));
}

class View final : public ForwardingFileSystem {
 public:
  View(FileSystem& files, v1::FileAccess access)
      : files_(GuardMounts(files, MarkersOf(access))), access_(std::move(access)) {
    for (const auto& [path, kept_at] : access_.uploads()) uploads_.Add(path);
    for (std::string& folder : *access_.mutable_readable()) {
      // Links are followed only up to the enclosing hidden folder. Below it, as in a folder of
      // homes, a user could have replaced their own folder with a link.
      const int64_t trusted = Innermost(access_.hidden(), folder);
      folder = WithStartResolved(folder, trusted < 0 ? folder.size() : trusted);
    }
    for (Folders* folders : {access_.mutable_writable(), access_.mutable_hidden()}) {
      for (std::string& folder : *folders) folder = WithStartResolved(folder, folder.size());
    }
  }

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    const auto upload = access_.uploads().find(NormalPath(path));
    if (upload != access_.uploads().end()) return files_->Open(upload->second);
    return Rechecked(ForwardingFileSystem::Open(path), path, Access::kRead);
  }

  absl::StatusOr<std::unique_ptr<MutableFile>> Edit(const std::string& path) override {
    return Rechecked(ForwardingFileSystem::Edit(path), path, Access::kWrite);
  }

  absl::StatusOr<bool> Exists(const std::string& path) override {
    if (uploads_.IsFile(path) || uploads_.IsFolder(path)) return true;
    absl::Status allowed = Check(path, Access::kRead);
    if (IsOutage(allowed)) return allowed;
    if (!allowed.ok()) return false;
    return files_->Exists(path);
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) override {
    if (uploads_.IsFolder(directory)) return uploads_.List(directory);
    if (uploads_.IsFile(directory)) {
      return absl::NotFoundError("cannot list " + directory + ": it is a file");
    }
    return ForwardingFileSystem::List(directory);
  }

  absl::StatusOr<std::vector<std::string>> Glob(const std::string& pattern) override {
    std::vector<std::string> paths = uploads_.Glob(pattern);
    if (!paths.empty()) return paths;
    // An object store's errors would tell which buckets there are.
    if (IsUrl(pattern)) GM_RETURN_IF_ERROR(Check(pattern, Access::kRead));
    GM_ASSIGN_OR_RETURN(paths, files_->Glob(pattern));
    // A match with ".." in it is dropped too, since it would reveal the folders on its way.
    absl::Status outage;
    std::erase_if(paths, [&](const std::string& path) {
      const absl::Status allowed = Check(path, Access::kRead);
      if (IsOutage(allowed)) outage = allowed;
      return !allowed.ok() || (access_.is_confined() && path != NormalPath(path));
    });
    GM_RETURN_IF_ERROR(outage);
    return paths;
  }

 private:
  absl::Status Forward(std::span<const std::string> paths, Access access, Call call) override {
    for (const std::string& path : paths) GM_RETURN_IF_ERROR(Check(path, access));
    return call(*files_);
  }

  // Checks where an open file really is, since a link may have changed after the first check.
  template <typename Opened>
  Opened Rechecked(Opened file, const std::string& path, Access mode) const {
    if (!file.ok() || !access_.is_confined() || Allows((*file)->Location(), mode)) return file;
    return Refusal(path, mode);
  }

  bool Allows(std::string_view real_path, Access mode) const {
    return !real_path.empty() && (Innermost(access_.writable(), real_path) >= 0 ||
                                  (mode == Access::kRead && MayRead(access_, real_path)));
  }

  absl::Status Check(const std::string& path, Access mode) const {
    if (!access_.is_confined()) return absl::OkStatus();
    std::error_code error;
    if (Allows(Resolved(path, error), mode)) return absl::OkStatus();
    if (IsLostMount(error.value()) && Allows(NormalPath(path), mode)) {
      return OutageError(absl::StrCat("cannot reach ", path, ": ", error.message()));
    }
    return Refusal(path, mode);
  }

  static absl::Status Refusal(std::string_view path, Access mode) {
    return absl::PermissionDeniedError(absl::StrCat(path,
                                                    " leads outside the folders that this job may ",
                                                    mode == Access::kRead ? "read" : "write in"));
  }

  const std::unique_ptr<FileSystem> files_;
  v1::FileAccess access_;
  PathTree uploads_;
};

}  // namespace

bool MayRead(const v1::FileAccess& access, std::string_view path) {
  return !access.is_confined() ||
         Innermost(access.readable(), path) > Innermost(access.hidden(), path);
}

Markers MarkersOf(const v1::FileAccess& access) {
  return {access.markers().begin(), access.markers().end()};
}

std::unique_ptr<FileSystem> JobFileSystem(FileSystem& files, v1::FileAccess access) {
  return std::make_unique<View>(files, std::move(access));
}

}  // namespace gradmesh
