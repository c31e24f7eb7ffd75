#include "coordinator/persistence/handed_over.h"

#include <algorithm>
#include <map>

#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/checkpoint/handover.h"
#include "common/compiler/mesh/layout.h"

namespace gradmesh::coordinator {

absl::Status CommitHandedOver(FileSystem& files, JobFolder& folder, const v1::JobRecord& record) {
  if (!record.train().has_plan()) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(
      const std::vector<v1::AttemptReport> reports,
      checkpoint::ReadHandovers(
          files, job_files::AttemptDirectory(record.job().directory(), record.attempts())));
  std::map<int64_t, std::map<int, const v1::SavedShard*>> by_step_and_rank;
  for (const v1::AttemptReport& report : reports) {
    const absl::StatusOr<int> added = folder.AddRecords(report);
    if (absl::IsDataLoss(added.status())) return absl::OkStatus();
    GM_RETURN_IF_ERROR(added.status());
    folder.AddEvents(report, *added).IgnoreError();
    for (const v1::SavedShard& shard : report.saved()) {
      if (!shard.error().empty()) continue;
      by_step_and_rank[shard.state().position().step()][shard.rank()] = &shard;
    }
  }

  for (const auto& [step, shards] : by_step_and_rank) {
    if (std::ssize(shards) != RankCount(record.train().plan().mesh())) continue;
    if (std::ranges::count(record.job().checkpoints(), step, &v1::Checkpoint::step) > 0) continue;
    const auto task = std::make_shared<v1::Task>();
    *task->mutable_spec() = record.job().spec();
    *task->mutable_train()->mutable_data() = record.train().data();
    *task->mutable_train()->mutable_plan() = record.train().plan();
    Effects::Commit commit = {.task = task, .program_fingerprint = record.program_fingerprint()};
    for (const auto& [rank, shard] : shards) {
      commit.shards.push_back(std::make_shared<const v1::SavedShard>(*shard));
    }
    const absl::Status status = folder.Commit(record.attempts(), commit.Manifest()).status();
    if (absl::IsDataLoss(status) || absl::IsNotFound(status)) continue;
    GM_RETURN_IF_ERROR(status);
    const std::string event =
        absl::StrCat("committed the checkpoint of step ", step, ", which its workers had left");
    folder.AddHistory(record.job(), absl::Now(), event).IgnoreError();
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::coordinator
