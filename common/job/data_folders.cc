#include "common/job/data_folders.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/job/media_files.h"

namespace gradmesh {
namespace {

absl::Status AddDataFiles(FileSystem& files, const std::string& path, bool reads_media,
                          std::vector<DataFile>& found) {
  const auto file = AsBadInput(files.Open(path));
  if (file.ok()) {
    GM_ASSIGN_OR_RETURN(const int64_t bytes, AsBadInput((*file)->Size()));
    found.push_back({path, bytes});
    return absl::OkStatus();
  }
  if (IsOutage(file.status())) return file.status();
  const absl::StatusOr<std::vector<std::string>> names = files.List(path);
  if (!names.ok()) return IsOutage(names.status()) ? names.status() : file.status();
  for (const std::string& name : *names) {
    const bool is_media = MediaKindOfName(name).has_value();
    if (name.starts_with('.') || (name.starts_with('_') && !(is_media && reads_media))) continue;
    if (is_media) {
      found.push_back({JoinPath(path, name)});
    } else {
      GM_RETURN_IF_ERROR(AddDataFiles(files, JoinPath(path, name), reads_media, found));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<DataFile>> DataFilesAt(FileSystem& files, const std::string& path,
                                                  bool reads_media) {
  std::vector<DataFile> found;
  GM_RETURN_IF_ERROR(AddDataFiles(files, path, reads_media, found));
  std::ranges::sort(found, {}, &DataFile::path);
  return found;
}

}  // namespace gradmesh
