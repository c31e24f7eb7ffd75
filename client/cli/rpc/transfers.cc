#include "client/cli/rpc/transfers.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "client/cli/local/data_reader.h"
#include "client/cli/rpc/uploader.h"
#include "common/job/data_folders.h"
#include "common/job/media.h"
#include "common/job/resolve.h"
#include "common/storage/job_files.h"
#include "common/storage/weight_files.h"

namespace gradmesh::cli {
namespace {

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
absl::StatusOr<std::vector<std::string>> LocalFilesOf(const NamedPath& named, bool resumes,
                                                      bool has_media) {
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
      GM_ASSIGN_OR_RETURN(const std::vector<DataFile> in_match,
                          DataFilesAt(files, match, has_media));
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

}  // namespace

absl::Status UploadFiles(const Client& client, bool all, v1::SubmitJobRequest& request) {
  GM_ASSIGN_OR_RETURN(const v1::ClusterInfo cluster, client.Call(&Api::GetCluster));
  const bool has_media = HasMedia(request.spec().data());
  v1::DataSpec uploaded = request.spec().data();
  uploaded.clear_train();
  uploaded.clear_eval();
  std::vector<std::string> to_pack;
  for (const NamedPath& named : PathsOf(request.spec())) {
    if (IsUrl(named.path) || (!all && CanRead(cluster, named.path))) continue;
    const absl::StatusOr<std::vector<std::string>> paths =
        LocalFilesOf(named, request.resume_job() != 0, has_media);
    GM_RETURN_IF_ERROR(AtField(named.field, paths.status()));
    const bool packs = has_media && named.names_rows() && !paths->empty();
    if (packs) uploaded.add_train(named.path);
    for (const std::string& path : *paths) {
      // The coordinator does not look into packs, so one file shows it that the path is uploaded.
      if (packs && path != paths->front()) {
        to_pack.push_back(path);
      } else {
        GM_RETURN_IF_ERROR(AtField(named.field, UploadFile(client, path, request)));
      }
    }
  }
  if (uploaded.train().empty()) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(const std::string in_tables, AskDataReader(uploaded, {"files"}));
  for (const std::string_view path : absl::StrSplit(in_tables, '\0', absl::SkipEmpty())) {
    if (all || !CanRead(cluster, std::string(path))) to_pack.emplace_back(path);
  }
  return AtField("data", UploadInPacks(client, std::move(to_pack), request));
}

}  // namespace gradmesh::cli
