#include "coordinator/persistence/relocation.h"

#include <string>
#include <vector>

#include "absl/log/log.h"
#include "absl/strings/str_replace.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/change_paths.h"
#include "common/job/state.h"
#include "common/storage/paths.h"
#include "coordinator/persistence/handed_over.h"

namespace gradmesh::coordinator {

absl::StatusOr<bool> Relocate(FileSystem& files, const Options& options, v1::JobRecord& record) {
  v1::Job& job = *record.mutable_job();
  const std::string former_directory = job.directory();
  const std::string directory = job_files::JobDirectory(options.storage, job.id());
  if (former_directory == directory) return false;
  const std::string former = JoinPath(ParentOf(ParentOf(NormalPath(former_directory))), "");
  const auto moved = [&](const std::string& path) {
    const std::string normal = NormalPath(path);
    if (JoinPath(normal, "") == former) return options.storage;
    if (!normal.starts_with(former)) return path;
    return JoinPath(options.storage, normal.substr(former.size()));
  };

  job.set_directory(directory);
  job.set_reason(absl::StrReplaceAll(job.reason(), {{former_directory, directory}}));
  ChangePaths(*job.mutable_spec(), moved);
  for (auto* checkpoints : {job.mutable_checkpoints(), record.mutable_damaged()}) {
    for (v1::Checkpoint& each : *checkpoints) each.set_directory(moved(each.directory()));
  }
  record.set_first_checkpoint(moved(record.first_checkpoint()));
  v1::FileAccess& access = *record.mutable_access();
  for (auto* paths : {record.mutable_earlier_directories(), access.mutable_readable()}) {
    for (std::string& path : *paths) path = moved(path);
  }
  // The former storage may still exist, so it stays hidden too.
  const std::vector<std::string> hidden(access.hidden().begin(), access.hidden().end());
  for (const std::string& path : hidden) {
    if (moved(path) != path) access.add_hidden(moved(path));
  }
  for (auto& [name, path] : *access.mutable_uploads()) path = moved(path);
  record.set_cache_directory(access.is_confined() ? JoinPath(options.cache, job.owner())
                                                  : options.cache);
  const bool is_same_place = NormalPath(former_directory) == NormalPath(directory);
  if (HasEnded(job) || is_same_place) return true;
  // The commit needs the Plan, which PrepareAgain drops.
  JobFolder folder(files, directory);
  absl::Status committed = CommitHandedOver(files, folder, record);
  // Only an outage stops the start, because deleting jobs to free a full disk needs a coordinator.
  if (IsOutage(committed)) return committed;
  LOG_IF(WARNING, !committed.ok())
      << "job " << job.id()
      << " loses the checkpoint that its workers have left: " << Printable(committed.message());
  PrepareAgain(record, "the storage has moved");
  return true;
}

void PrepareAgain(v1::JobRecord& record, std::string_view reason) {
  record.clear_attempt();
  record.clear_train();
  record.set_needs_rewind(false);
  record.mutable_job()->set_state(record.wants_pause() ? v1::Job::PAUSED : v1::Job::QUEUED);
  record.mutable_job()->set_reason(reason);
}

}  // namespace gradmesh::coordinator
