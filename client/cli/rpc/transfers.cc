#include "client/cli/rpc/transfers.h"

#include <algorithm>
#include <filesystem>
#include <iostream>

#include "absl/cleanup/cleanup.h"
#include "client/cli/local/empty_folder.h"
#include "common/base/text.h"
#include "common/job/resolve.h"
#include "common/job/state.h"
#include "common/storage/job_files.h"
#include "common/storage/weight_files.h"
#include "common/system/process/stop_signals.h"
#include "common/system/security/digest.h"

namespace gradmesh::cli {
namespace {

constexpr int64_t kChunkBytes = 1 << 20;

// Returns the files on this host that a path of a job stands for. The list is empty if there are
// none here; the cluster then finds them or reports that they are missing.
absl::StatusOr<std::vector<std::string>> LocalFilesOf(const NamedPath& named) {
  FileSystem& files = LocalFileSystem();
  if (!files.Exists(named.path).value_or(false)) {
    return named.field.starts_with("data.")
               ? files.Glob(named.path).value_or(std::vector<std::string>())
               : std::vector<std::string>();
  }
  if (!named.field.starts_with("model.weights")) return std::vector{named.path};
  GM_ASSIGN_OR_RETURN(const WeightFiles found, FindWeightFiles(files, named.path));
  std::vector paths(found.parts.begin(), found.parts.end());
  if (!found.index.empty()) paths.push_back(found.index);
  if (const std::string folder = TrainedFolderOf(files, named.path).value_or(""); !folder.empty()) {
    paths.push_back(JoinPath(folder, job_files::kModelManifest));
    paths.push_back(JoinPath(folder, job_files::kVocabularies));
    paths.push_back(JoinPath(folder, job_files::kProgram));
  }
  return paths;
}

// Returns whether the cluster can read `path` with no upload. If the cluster may read anywhere, a
// host that mounts its storage folder is taken to share its other files too.
bool CanRead(const v1::ClusterInfo& cluster, const std::string& path) {
  const auto holds = [&](const std::string& folder) { return IsInside(NormalPath(path), folder); };
  if (holds(cluster.storage()) || std::ranges::any_of(cluster.roots(), holds)) return true;
  return cluster.reads_anywhere() &&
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
  for (bool is_first = true;; is_first = false) {
    const absl::StatusOr<v1::UploadChunkResponse> answer =
        client.CallWithRetries(&Api::UploadChunk, request);
    GM_RETURN_IF_ERROR(Annotate(path, answer.status()));
    if (answer->is_complete()) return request.sha256();
    if (is_first) {
      std::cerr << "uploading " << Printable(path) << " ("
                << FormatBytes(request.size() - answer->received()) << ")\n";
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
    if (!all && CanRead(cluster, named.path)) continue;
    const absl::StatusOr<std::vector<std::string>> paths = LocalFilesOf(named);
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

absl::Status DownloadModel(const Client& client, const v1::Job& job, const std::string& directory) {
  FileSystem& files = LocalFileSystem();
  if (job.state() != v1::Job::SUCCEEDED) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", job.id(), " has no model; it is ", StateName(job.state())));
  }
  GM_RETURN_IF_ERROR(CheckIsNewOrEmpty(directory));
  std::string target = NormalPath(std::filesystem::absolute(directory).string());
  if (target.ends_with('/')) target.pop_back();
  const std::string draft = absl::StrCat(target, ".download-", RandomHex(4));
  GM_RETURN_IF_ERROR(files.MakeDirectories(draft));
  const absl::Cleanup remove_draft = [&] { files.RemoveAll(draft).IgnoreError(); };
  std::vector names = {std::string(job_files::kMetrics)};
  names.insert(names.end(), job.model_files().begin(), job.model_files().end());
  for (const std::string& name : names) {
    if (name != FileName(name)) {
      return absl::DataLossError(absl::StrCat("cannot download the model: the coordinator lists ",
                                              Quoted(name), ", which is not a plain file name"));
    }
    GM_ASSIGN_OR_RETURN(const auto file, files.Edit(JoinPath(draft, name)));
    int64_t end = 0;
    const auto append = [&](std::string_view part) {
      if (StopSignalCount() > 0) return absl::CancelledError("interrupted");
      return file->WriteAt(std::exchange(end, end + std::ssize(part)), part);
    };
    GM_RETURN_IF_ERROR(client.ReadFile(job.id(), name, 0, append).status());
    GM_RETURN_IF_ERROR(file->Sync());
  }
  return files.Move(draft, target);
}

}  // namespace gradmesh::cli
