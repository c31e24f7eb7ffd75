// The commands that work on a job's folder.

#include <algorithm>
#include <iostream>

#include "absl/strings/numbers.h"
#include "client/cli/client.h"
#include "client/cli/commands.h"
#include "client/cli/listings.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/model_files.h"
#include "common/checkpoint/reader.h"
#include "common/job/reflection.h"
#include "common/storage/job_files.h"

namespace gradmesh::cli {
namespace {

absl::StatusOr<std::string> FolderOf(const Arguments& arguments) {
  std::string folder = arguments.source;
  if (int64_t id = 0; !LocalFileSystem().Exists(folder) && absl::SimpleAtoi(folder, &id)) {
    GM_ASSIGN_OR_RETURN(const Client client, Client::For(arguments.coordinator));
    GM_ASSIGN_OR_RETURN(const v1::Job job, client.About(&Api::GetJob, id));
    if (job.directory().empty()) {
      return absl::PermissionDeniedError(absl::StrCat("job ", id, " is not shared with you"));
    }
    folder = job.directory();
  }
  if (LocalFileSystem().Exists(folder)) return folder;
  return BadInput("there is no folder ", folder, " on this host");
}

absl::StatusOr<std::string> PickCheckpoint(const std::string& folder, const std::string& which) {
  FileSystem& files = LocalFileSystem();
  if (which.empty() && files.Exists(JoinPath(folder, job_files::kCheckpointManifest))) {
    return folder;
  }
  GM_ASSIGN_OR_RETURN(std::vector<v1::Checkpoint> all, checkpoint::List(files, folder));
  const v1::Checkpoint* picked = nullptr;
  for (const v1::Checkpoint& checkpoint : all) {
    const bool is_best =
        checkpoint.has_score() && (!picked || checkpoint.score() > picked->score());
    const bool is_wanted = which == "best" ? is_best : which.empty() && checkpoint.damage().empty();
    if (is_wanted || which == absl::StrCat(checkpoint.step())) picked = &checkpoint;
  }
  if (picked != nullptr) return picked->directory();
  return BadInput(folder, " has no ",
                  which.empty()     ? "whole checkpoint"
                  : which == "best" ? "checkpoint of a step with an evaluation"
                                    : "checkpoint of the step " + Quoted(which));
}

}  // namespace

absl::Status Checkpoints(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const std::string folder, FolderOf(arguments));
  GM_ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> all,
                      checkpoint::List(LocalFileSystem(), folder, /*thorough=*/!arguments.quick));
  v1::CheckpointList list;
  list.mutable_checkpoints()->Assign(all.begin(), all.end());
  std::cout << (arguments.json ? ToJson(list) : FormatCheckpoints(list, !arguments.quick));
  const int64_t damaged = std::ssize(all) - std::ranges::count(all, "", &v1::Checkpoint::damage);
  return damaged == 0 ? absl::OkStatus()
                      : absl::DataLossError("found " + Counted(damaged, "damaged checkpoint"));
}

absl::Status Export(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const std::string folder, FolderOf(arguments));
  GM_ASSIGN_OR_RETURN(const std::string checkpoint, PickCheckpoint(folder, arguments.step));
  GM_ASSIGN_OR_RETURN(const checkpoint::Reader reader,
                      checkpoint::Reader::Open(LocalFileSystem(), checkpoint));
  for (const std::string& name : checkpoint::ModelFiles(reader.manifest().job())) {
    if (!LocalFileSystem().Exists(JoinPath(arguments.out, name))) continue;
    return BadInput(arguments.out, " already has ", name, "; choose another --out");
  }
  GM_RETURN_IF_ERROR(checkpoint::ExportModel(LocalFileSystem(), checkpoint, arguments.out));
  std::cout << "from: " << Printable(checkpoint)
            << "\nmodel: " << Printable(JoinPath(arguments.out, job_files::kWeights)) << '\n';
  return absl::OkStatus();
}

}  // namespace gradmesh::cli
