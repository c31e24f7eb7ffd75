#include "worker/data/prepared_folder.h"

#include "common/base/status.h"
#include "common/job/prepared_manifest.h"
#include "worker/data/checked_file.h"

namespace gradmesh::data {

absl::StatusOr<PreparedFolder> PreparedFolder::Open(FileSystem& files, const std::string& directory,
                                                    const Options& options) {
  GM_ASSIGN_OR_RETURN(v1::PreparedManifest manifest, ReadPreparedManifest(files, directory));
  PreparedFolder folder(files, directory, std::move(manifest));
  folder.memory_left_ = options.memory_bytes;
  if (IsUrl(directory)) {
    const int64_t limit = options.local_cache.empty() ? 0 : options.local_cache_limit;
    GM_ASSIGN_OR_RETURN(folder.chunks_, LocalChunks::Open(options.local_cache, limit));
  }
  return folder;
}

PreparedFolder::PreparedFolder(FileSystem& files, std::string directory,
                               v1::PreparedManifest manifest)
    : files_(&files),
      directory_(std::move(directory)),
      manifest_(std::make_shared<v1::PreparedManifest>(std::move(manifest))) {}

absl::StatusOr<std::shared_ptr<const CheckedFile>> PreparedFolder::OpenFile(
    const std::string& name) {
  std::shared_ptr<const CheckedFile>& file = opened_[name];
  if (file != nullptr) return file;
  const std::string path = JoinPath(directory_, name);
  GM_ASSIGN_OR_RETURN(const auto* listed, FindPreparedFile(*manifest_, path));
  const bool fits = listed->bytes() <= memory_left_;
  if (fits) memory_left_ -= listed->bytes();
  GM_ASSIGN_OR_RETURN(file, CheckedFile::Open({*files_, path, {manifest_, listed}, chunks_, fits}));
  return file;
}

}  // namespace gradmesh::data
