#include "common/job/job_file_system.h"

#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "common/base/status.h"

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
std::string Resolved(const std::string& path) {
  std::error_code error;
  return std::filesystem::weakly_canonical(path, error);
}

std::string WithStartResolved(const std::string& path, size_t length) {
  const std::string start = Resolved(path.substr(0, length));
  if (start.empty()) return path;
  return length >= path.size() ? start : JoinPath(start, path.substr(length));
}

class View final : public FileSystem {
 public:
  View(FileSystem& files, v1::FileAccess access) : files_(files), access_(std::move(access)) {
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

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path, Mode mode) override {
    const auto upload = access_.uploads().find(NormalPath(path));
    if (mode == Mode::kRead && upload != access_.uploads().end()) {
      return files_.Open(upload->second, mode);
    }
    GM_RETURN_IF_ERROR(Check(path, mode));
    GM_ASSIGN_OR_RETURN(std::unique_ptr<File> file, files_.Open(path, mode));
    // A link may have changed since the check.
    if (access_.is_confined() && !Allows(file->Location(), mode)) return Refusal(path, mode);
    return file;
  }

  bool Exists(const std::string& path) override {
    return access_.uploads().contains(NormalPath(path)) || !UploadsIn(path).empty() ||
           (Check(path, Mode::kRead).ok() && files_.Exists(path));
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) override {
    if (const std::set<std::string> names = UploadsIn(directory); !names.empty()) {
      return std::vector(names.begin(), names.end());
    }
    GM_RETURN_IF_ERROR(Check(directory, Mode::kRead));
    return files_.List(directory);
  }

  std::vector<std::string> Glob(const std::string& pattern) override {
    const std::string normal = NormalPath(pattern);
    std::vector<std::string> paths;
    for (const auto& [path, kept_at] : access_.uploads()) {
      if (fnmatch(normal.c_str(), path.c_str(), FNM_PATHNAME | FNM_PERIOD) == 0) {
        paths.push_back(path);
      }
    }
    std::ranges::sort(paths);
    if (!paths.empty()) return paths;
    paths = files_.Glob(pattern);
    // A match with ".." in it is dropped too, since it would reveal the folders on its way.
    std::erase_if(paths, [&](const std::string& path) {
      return !Check(path, Mode::kRead).ok() || (access_.is_confined() && path != NormalPath(path));
    });
    return paths;
  }

  absl::Status MakeDirectories(const std::string& path) override {
    GM_RETURN_IF_ERROR(Check(path, Mode::kWrite));
    return files_.MakeDirectories(path);
  }

  absl::Status Rename(const std::string& from, const std::string& to) override {
    GM_RETURN_IF_ERROR(Check(from, Mode::kWrite));
    GM_RETURN_IF_ERROR(Check(to, Mode::kWrite));
    return files_.Rename(from, to);
  }

  absl::Status RemoveAll(const std::string& path) override {
    GM_RETURN_IF_ERROR(Check(path, Mode::kWrite));
    return files_.RemoveAll(path);
  }

  absl::Status SyncDirectory(const std::string& path) override {
    GM_RETURN_IF_ERROR(Check(path, Mode::kWrite));
    return files_.SyncDirectory(path);
  }

 private:
  bool Allows(std::string_view real_path, Mode mode) const {
    return !real_path.empty() && (Innermost(access_.writable(), real_path) >= 0 ||
                                  (mode == Mode::kRead && MayRead(access_, real_path)));
  }

  absl::Status Check(const std::string& path, Mode mode) const {
    return !access_.is_confined() || Allows(Resolved(path), mode) ? absl::OkStatus()
                                                                  : Refusal(path, mode);
  }

  static absl::Status Refusal(std::string_view path, Mode mode) {
    return absl::PermissionDeniedError(absl::StrCat(path,
                                                    " leads outside the folders that this job may ",
                                                    mode == Mode::kRead ? "read" : "write in"));
  }

  std::set<std::string> UploadsIn(const std::string& directory) const {
    const std::string start = JoinPath(NormalPath(directory), "");
    std::set<std::string> names;
    for (const auto& [path, kept_at] : access_.uploads()) {
      if (!path.starts_with(start)) continue;
      names.insert(path.substr(start.size(), path.find('/', start.size()) - start.size()));
    }
    return names;
  }

  FileSystem& files_;
  v1::FileAccess access_;
};

}  // namespace

bool MayRead(const v1::FileAccess& access, std::string_view path) {
  return !access.is_confined() ||
         Innermost(access.readable(), path) > Innermost(access.hidden(), path);
}

std::unique_ptr<FileSystem> JobFileSystem(FileSystem& files, v1::FileAccess access) {
  return std::make_unique<View>(files, std::move(access));
}

}  // namespace gradmesh
