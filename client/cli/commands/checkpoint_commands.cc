// `gradmesh checkpoints` and `gradmesh export`. Both read a job's folder. For a job that is given
// by its id, the coordinator finds that folder, and reads it if this user cannot.

#include <algorithm>
#include <iostream>

#include "absl/strings/numbers.h"
#include "client/cli/commands/commands.h"
#include "client/cli/display/listings.h"
#include "client/cli/local/buckets.h"
#include "client/cli/rpc/job_folders.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/folder.h"
#include "common/checkpoint/model_files.h"
#include "common/checkpoint/reader.h"
#include "common/checkpoint/resumable.h"
#include "common/job/reflection.h"
#include "common/storage/job_files.h"
#include "common/storage/weight_files.h"

namespace gradmesh::cli {
namespace {

struct CheckpointSource {
  FileSystem& files() const { return on_cluster ? *on_cluster : AnyFileSystem(); }

  std::string folder;
  std::unique_ptr<FileSystem> on_cluster;
};

absl::StatusOr<CheckpointSource> SourceOf(const Arguments& arguments) {
  const std::string& folder = arguments.source;
  if (int64_t id = 0;
      !LocalFileSystem().Exists(folder).value_or(false) && absl::SimpleAtoi(folder, &id)) {
    GM_ASSIGN_OR_RETURN(Client client, Client::For(arguments.coordinator));
    GM_ASSIGN_OR_RETURN(const v1::Job job, client.CallWithId(&Api::GetJob, id));
    if (job.directory().empty()) {
      return absl::PermissionDeniedError(absl::StrCat("job ", id, " is not shared with you"));
    }
    return CheckpointSource{job.directory(), WithJobFolders(std::move(client), job.directory())};
  }
  GM_ASSIGN_OR_RETURN(const bool exists, AsBadInput(AnyFileSystem().Exists(folder)));
  if (exists) return CheckpointSource{folder};
  GM_RETURN_IF_ERROR(CheckBucket(folder));
  return BadInput("there is no folder ", folder, IsUrl(folder) ? "" : " on this host");
}

struct ChosenCheckpoint {
  std::string checkpoint;
  // Whether to export the best weights, which the checkpoint keeps for `restore_best`, instead of
  // the weights of its own step.
  bool kept_best = false;
};

// Chooses the best of the undamaged checkpoints `intact`, which are oldest first. The newest one
// records the best score so far, and so reveals when the best step has no checkpoint.
absl::StatusOr<ChosenCheckpoint> ChooseBest(FileSystem& files, const std::string& folder,
                                            const std::vector<v1::Checkpoint>& intact) {
  if (intact.empty()) return BadInput(folder, " has no complete, undamaged checkpoint");
  GM_ASSIGN_OR_RETURN(const v1::CheckpointManifest newest,
                      checkpoint::ReadManifest(files, intact.back().directory()));
  const v1::Checkpoint* best = nullptr;
  for (const v1::Checkpoint& each : intact) {
    if (!each.has_score() || (best != nullptr && each.score() <= best->score())) continue;
    GM_ASSIGN_OR_RETURN(const auto manifest, checkpoint::ReadManifest(files, each.directory()));
    if (checkpoint::MonitorTheSame(manifest.job(), newest.job())) best = &each;
  }
  const v1::TrainingState& state = newest.state();
  if (best != nullptr && (!state.has_best_score() || best->score() >= state.best_score())) {
    return ChosenCheckpoint{best->directory()};
  }
  if (!state.has_best_score()) {
    return BadInput(folder, " has no best checkpoint, because none was saved after an evaluation");
  }
  if (newest.job().train().early_stopping().restore_best()) {
    return ChosenCheckpoint{intact.back().directory(), /*kept_best=*/true};
  }
  return BadInput(folder, " has no checkpoint of its best evaluation: ",
                  newest.job().checkpoint().on_best()
                      ? "that checkpoint is damaged, was removed, or is in the folder of the job "
                        "that this one resumed"
                      : "the job had checkpoint.on_best off",
                  ". gradmesh checkpoints lists the steps that --step can take");
}

// On a cluster, the checkpoints from before a resume stay in the earlier job's folder.
absl::Status AddCheckpointsOfResumedJobs(FileSystem& files, const std::string& folder,
                                         std::vector<v1::Checkpoint>& all) {
  GM_ASSIGN_OR_RETURN(v1::Job job, checkpoint::ReadStatus(files, folder));
  while (job.resumed_job() > 0 && job.resumed_job() < job.id()) {
    const std::string earlier = JoinPath(folder, absl::StrCat("../", job.resumed_job()));
    // The earlier job may not be shared with this user.
    v1::Job resumed = checkpoint::ReadStatus(files, earlier).value_or(v1::Job());
    if (resumed.id() != job.resumed_job()) break;
    GM_ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> more, checkpoint::List(files, earlier));
    all.insert(all.begin(), more.begin(), more.end());
    job = std::move(resumed);
  }
  return absl::OkStatus();
}

absl::StatusOr<ChosenCheckpoint> ChooseCheckpoint(FileSystem& files, const std::string& folder,
                                                  const std::string& which) {
  GM_ASSIGN_OR_RETURN(const bool is_checkpoint,
                      files.Exists(JoinPath(folder, job_files::kCheckpointManifest)));
  if (which.empty() && is_checkpoint) return ChosenCheckpoint{folder};
  GM_ASSIGN_OR_RETURN(std::vector<v1::Checkpoint> all, checkpoint::List(files, folder));
  for (const v1::Checkpoint& each : all) {
    if (which == absl::StrCat(each.step())) return ChosenCheckpoint{each.directory()};
  }
  if (which == "best") GM_RETURN_IF_ERROR(AddCheckpointsOfResumedJobs(files, folder, all));
  std::erase_if(all, [](const v1::Checkpoint& each) { return !each.damage().empty(); });
  if (which == "best") return ChooseBest(files, folder, all);
  if (which.empty() && !all.empty()) return ChosenCheckpoint{all.back().directory()};
  return BadInput(
      folder, " has no ",
      which.empty() ? "complete, undamaged checkpoint" : "checkpoint of step " + Quoted(which));
}

}  // namespace

absl::Status Checkpoints(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const CheckpointSource source, SourceOf(arguments));
  GM_ASSIGN_OR_RETURN(
      const std::vector<v1::Checkpoint> all,
      checkpoint::List(source.files(), source.folder, /*thorough=*/!arguments.quick));
  v1::CheckpointList list;
  list.mutable_checkpoints()->Assign(all.begin(), all.end());
  std::cout << (arguments.json ? ToJson(list) : FormatCheckpoints(list, !arguments.quick));
  const int64_t damaged = std::ssize(all) - std::ranges::count(all, "", &v1::Checkpoint::damage);
  return damaged == 0 ? absl::OkStatus()
                      : absl::DataLossError("found " + Counted(damaged, "damaged checkpoint"));
}

absl::Status Export(const Arguments& arguments) {
  GM_ASSIGN_OR_RETURN(const CheckpointSource source, SourceOf(arguments));
  GM_RETURN_IF_ERROR(CheckBucket(arguments.out));
  GM_ASSIGN_OR_RETURN(const ChosenCheckpoint chosen,
                      ChooseCheckpoint(source.files(), source.folder, arguments.step));
  // Any other weights in the folder could hide the exported ones.
  GM_ASSIGN_OR_RETURN(const auto present, AsBadInput(ListIfExists(AnyFileSystem(), arguments.out)));
  if (const auto other = std::ranges::find_if(present, IsWeightsName); other != present.end()) {
    return BadInput(arguments.out, " already has ", *other, "; choose another --out");
  }
  GM_ASSIGN_OR_RETURN(
      const std::string weights,
      checkpoint::ExportModel(source.files(), chosen.checkpoint, arguments.out, chosen.kept_best));
  std::cout << "from: " << Printable(chosen.checkpoint)
            << (chosen.kept_best ? ", its best weights" : "") << "\nmodel: " << Printable(weights)
            << '\n';
  return absl::OkStatus();
}

}  // namespace gradmesh::cli
