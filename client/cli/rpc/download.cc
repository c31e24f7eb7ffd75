#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "client/cli/local/empty_folder.h"
#include "client/cli/rpc/transfers.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/state.h"
#include "common/storage/job_files.h"
#include "common/storage/safetensors.h"
#include "common/system/process/stop_signals.h"
#include "common/system/security/digest.h"

namespace gradmesh::cli {
namespace {

// The name of a download's draft folder has this and random digits, so that it has one writer.
constexpr std::string_view kDownloadDraft = ".download-";

absl::Status DownloadFile(const Client& client, int64_t job, const std::string& path) {
  v1::ReadJobFileRequest request;
  request.set_id(job);
  request.set_name(FileName(path));
  std::unique_ptr<Writer> writer;
  while (StopSignalCount() == 0) {
    GM_ASSIGN_OR_RETURN(const v1::ReadJobFileResponse part,
                        client.CallWithRetries(&Api::ReadJobFile, request));
    if (writer == nullptr) {
      GM_ASSIGN_OR_RETURN(writer, AnyFileSystem().Create(path, part.size()));
    }
    GM_RETURN_IF_ERROR(writer->Append(part.data()));
    request.set_offset(request.offset() + std::ssize(part.data()));
    if (request.offset() == part.size()) return writer->Commit();
    if (part.data().empty()) return absl::DataLossError("the file has changed on the cluster");
  }
  return absl::CancelledError("interrupted");
}

absl::Status VerifyDownload(const std::string& path) {
  if (!path.ends_with(".safetensors")) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(const auto file, AnyFileSystem().Open(path));
  absl::Status status = safetensors::VerifyChecksum(*file);
  if (!absl::IsDataLoss(status) && !absl::IsInvalidArgument(status)) return status;
  return absl::DataLossError(
      absl::StrCat(status.message(), "; gradmesh export writes the model again from a checkpoint"));
}

absl::Status FillDraft(const Client& client, int64_t job, const std::vector<std::string>& names,
                       const std::string& draft) {
  for (const std::string& name : names) {
    absl::Status status = DownloadFile(client, job, JoinPath(draft, name));
    if (absl::IsCancelled(status)) return status;
    if (status.ok()) status = VerifyDownload(JoinPath(draft, name));
    GM_RETURN_IF_ERROR(Annotate(absl::StrCat("cannot download ", name, " of job ", job), status));
  }
  return absl::OkStatus();
}

absl::Status DownloadToDisk(const Client& client, int64_t job,
                            const std::vector<std::string>& names, const std::string& directory) {
  FileSystem& files = LocalFileSystem();
  GM_RETURN_IF_ERROR(CheckIsNewOrEmpty(directory));
  std::string target = NormalPath(AbsolutePath(directory));
  if (target.ends_with('/')) target.pop_back();
  const std::string draft = absl::StrCat(target, kDownloadDraft, RandomHex(8));
  const absl::Cleanup remove_draft = [&] { files.RemoveAll(draft).IgnoreError(); };
  GM_RETURN_IF_ERROR(FillDraft(client, job, names, draft));
  // The rename fails if the folder has gained files in the meantime.
  GM_RETURN_IF_ERROR(files.Move(draft, target));
  return files.SyncDirectory(ParentOf(target));
}

// An object store cannot rename a folder, so a lock keeps other downloads and runs out of it.
absl::Status DownloadToBucket(const Client& client, int64_t job,
                              const std::vector<std::string>& names, const std::string& directory) {
  FileSystem& files = AnyFileSystem();
  const std::string id = RandomHex(8);
  const auto lock = files.Lock(JoinPath(directory, job_files::kRunLock), id);
  if (absl::IsAlreadyExists(lock.status())) {
    return BadInput(directory, " is in use by another process; choose another folder");
  }
  GM_RETURN_IF_ERROR(lock.status());
  GM_ASSIGN_OR_RETURN(std::vector<std::string> present, ListIfExists(files, directory));
  std::erase(present, job_files::kRunLock);
  const auto is_draft = [](const std::string& name) { return name.starts_with(kDownloadDraft); };
  if (!std::ranges::all_of(present, is_draft)) {
    return BadInput(directory, " exists and is not an empty folder; choose another");
  }
  // Whoever wrote these drafts has lost the lock.
  for (const std::string& name : present) {
    files.RemoveDrafts({JoinPath(directory, name)}).IgnoreError();
    GM_RETURN_IF_ERROR(files.RemoveAll(JoinPath(directory, name)));
  }
  const std::string draft = JoinPath(directory, absl::StrCat(kDownloadDraft, id));
  const absl::Cleanup remove_draft = [&] { files.RemoveAll(draft).IgnoreError(); };
  GM_RETURN_IF_ERROR(FillDraft(client, job, names, draft));
  absl::Cleanup remove_all = [&] {
    for (const std::string& name : names) files.RemoveAll(JoinPath(directory, name)).IgnoreError();
  };
  for (const std::string& name : names) {
    GM_RETURN_IF_ERROR(files.Move(JoinPath(draft, name), JoinPath(directory, name)));
  }
  std::move(remove_all).Cancel();
  return absl::OkStatus();
}

}  // namespace

absl::Status DownloadModel(const Client& client, const v1::Job& job, const std::string& directory) {
  if (job.state() != v1::Job::SUCCEEDED) {
    return absl::FailedPreconditionError(
        absl::StrCat("job ", job.id(), " has no model; it is ", StateName(job.state())));
  }
  // A job lists its weights, or their index, last.
  std::vector names = {std::string(job_files::kMetrics)};
  names.insert(names.end(), job.model_files().begin(), job.model_files().end());
  for (const std::string& name : names) {
    if (name.empty() || name == "." || name == ".." || name != FileName(name)) {
      return absl::DataLossError(absl::StrCat("cannot download the model: the coordinator lists ",
                                              Quoted(name), ", which is not a plain file name"));
    }
  }
  return IsUrl(directory) ? DownloadToBucket(client, job.id(), names, directory)
                          : DownloadToDisk(client, job.id(), names, directory);
}

}  // namespace gradmesh::cli
