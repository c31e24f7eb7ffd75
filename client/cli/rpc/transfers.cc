#include "client/cli/rpc/transfers.h"

#include <algorithm>
#include <iostream>

#include "common/base/text.h"
#include "common/job/data_folders.h"
#include "common/job/resolve.h"
#include "common/storage/job_files.h"
#include "common/storage/weight_files.h"
#include "common/system/security/digest.h"

namespace gradmesh::cli {
namespace {

constexpr int64_t kChunkBytes = 1 << 20;
// An upload starts again when the coordinator restarts or its storage has been away.
constexpr int kMostUploadRestarts = 5;

absl::StatusOr<std::vector<std::string>> FilesOfWeights(const std::string& path) {
  FileSystem& files = LocalFileSystem();
  GM_ASSIGN_OR_RETURN(const WeightFiles found, FindWeightFiles(files, path));
  std::vector paths(found.parts.begin(), found.parts.end());
  if (!found.index.empty()) paths.push_back(found.index);
  GM_ASSIGN_OR_RETURN(const std::string folder, TrainedFolderOf(files, path));
  if (!folder.empty()) {
    paths.push_back(JoinPath(folder, job_files::kModelManifest));
    paths.push_back(JoinPath(folder, job_files::kVocabularies));
    paths.push_back(JoinPath(folder, job_files::kProgram));
  }
  for (const std::string& each : paths) GM_RETURN_IF_ERROR(AsBadInput(files.Open(each)).status());
  return paths;
}

// Returns the files on this host that a path of a job stands for. The list is empty if there are
// none here; the cluster then finds them or reports that they are missing.
absl::StatusOr<std::vector<std::string>> LocalFilesOf(const NamedPath& named, bool resumes) {
  FileSystem& files = LocalFileSystem();
  const absl::StatusOr<bool> found = files.Exists(named.path);
  if (gradmesh::IsOutage(found.status())) return found.status();
  // The path may be in a folder that only the cluster's user may enter.
  const bool exists = found.value_or(false);
  std::vector<std::string> paths;
  if (named.names_rows()) {
    std::vector<std::string> matches = {named.path};
    if (!exists) {
      const absl::StatusOr<std::vector<std::string>> globbed = files.Glob(named.path);
      if (gradmesh::IsOutage(globbed.status())) return globbed.status();
      matches = globbed.value_or(paths);
    }
    for (const std::string& match : matches) {
      GM_ASSIGN_OR_RETURN(const std::vector<DataFile> in_match, DataFilesAt(files, match));
      for (const DataFile& file : in_match) paths.push_back(file.path);
    }
  } else if (exists && named.field.starts_with("model.weights")) {
    absl::StatusOr<std::vector<std::string>> weights = FilesOfWeights(named.path);
    // A job that resumes can do without a base model of which files have been deleted.
    if (!resumes || !absl::IsInvalidArgument(weights.status())) return weights;
  } else if (exists) {
    paths.push_back(named.path);
  }
  return paths;
}

// Returns whether the cluster can read `path` with no upload. If the cluster may read anywhere, a
// host that mounts its storage folder is taken to share its other files too. A bucket says
// nothing about that.
bool CanRead(const v1::ClusterInfo& cluster, const std::string& path) {
  const auto holds = [&](const std::string& folder) { return IsInside(NormalPath(path), folder); };
  if (holds(cluster.storage()) || std::ranges::any_of(cluster.roots(), holds)) return true;
  return cluster.reads_anywhere() && !IsUrl(cluster.storage()) &&
         ReadFile(LocalFileSystem(), JoinPath(cluster.storage(), job_files::kStorageToken), 100)
                 .value_or("") == cluster.storage_id();
}

// Uploads what the cluster lacks of a file, and returns the file's SHA-256.
absl::StatusOr<std::string> Upload(const Client& client, const std::string& path) {
  GM_ASSIGN_OR_RETURN(const auto file, AsBadInput(LocalFileSystem().Open(path)));
  Digest digest;
  v1::UploadChunkRequest request;
  GM_RETURN_IF_ERROR(ForEachPiece(*file, [&](std::string_view piece) {
    digest.Add(piece);
    request.set_size(request.size() + std::ssize(piece));
  }));
  request.set_sha256(digest.Finish());
  int restarts = 0;
  for (bool is_first = true;;) {
    const absl::StatusOr<v1::UploadChunkResponse> answer =
        client.CallWithRetries(&Api::UploadChunk, request);
    GM_RETURN_IF_ERROR(Annotate(path, answer.status()));
    if (answer->is_complete()) return request.sha256();
    if (answer->is_verifying()) {
      request.set_offset(answer->received());
      request.clear_data();
      continue;
    }
    if (std::exchange(is_first, false)) {
      std::cerr << "uploading " << Printable(path) << " ("
                << FormatBytes(request.size() - answer->received()) << ")\n";
    }
    if (answer->received() < request.offset() && ++restarts > kMostUploadRestarts) {
      return absl::UnavailableError(absl::StrCat("cannot upload ", path,
                                                 ": the coordinator has lost it ", restarts,
                                                 " times; check the cluster's storage"));
    }
    request.set_offset(answer->received());
    std::string& data = *request.mutable_data();
    data.resize(std::clamp<int64_t>(request.size() - request.offset(), 0, kChunkBytes));
    GM_ASSIGN_OR_RETURN(const int64_t count, file->ReadAt(request.offset(), data));
    if (count < std::ssize(data)) return BadInput(path, " has changed while it was being uploaded");
  }
}

}  // namespace

absl::Status UploadFiles(const Client& client, bool all, v1::SubmitJobRequest& request) {
  GM_ASSIGN_OR_RETURN(const v1::ClusterInfo cluster, client.Call(&Api::GetCluster));
  for (const NamedPath& named : PathsOf(request.spec())) {
    if (IsUrl(named.path) || (!all && CanRead(cluster, named.path))) continue;
    const absl::StatusOr<std::vector<std::string>> paths =
        LocalFilesOf(named, request.resume_job() != 0);
    GM_RETURN_IF_ERROR(AtField(named.field, paths.status()));
    for (const std::string& path : *paths) {
      if (!IsUtf8(path)) return BadField(named.field, "the path ", Quoted(path), " is not UTF-8");
      if (request.uploads().contains(NormalPath(path))) continue;
      const absl::StatusOr<std::string> sha256 = Upload(client, path);
      GM_RETURN_IF_ERROR(AtField(named.field, sha256.status()));
      (*request.mutable_uploads())[NormalPath(path)] = *sha256;
    }
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::cli
