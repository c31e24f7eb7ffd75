#include "worker/daemon/spool.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/checkpoint/folder.h"

namespace gradmesh::worker {
namespace {

constexpr int kShardsKept = 2;

}  // namespace

void Spool::Add(const v1::RankMessage& message) {
  for (const v1::Record& record : message.records()) records_.push_back(record.SerializeAsString());
  shards_.insert(shards_.end(), message.saved().begin(), message.saved().end());
}

bool Spool::Fill(v1::AttemptReport& report, int most_records) const {
  report.set_first_record(first_record_);
  for (const std::string& record : records_) {
    if (report.records_size() == most_records) return false;
    report.add_records()->ParseFromString(record);
  }
  report.mutable_saved()->Assign(shards_.begin(), shards_.end());
  return true;
}

bool Spool::Acknowledge(const v1::ReportReceipt::Entry& receipt) {
  std::erase_if(shards_, [&](const v1::SavedShard& shard) {
    return shard.state().position().step() <= receipt.settled_step();
  });
  const bool has_taken_some = receipt.records() > first_record_;
  for (; first_record_ < receipt.records() && !records_.empty(); ++first_record_) {
    records_.pop_front();
  }
  return has_taken_some && !records_.empty();
}

std::vector<std::string> Spool::DropOldShards() {
  std::vector<std::string> paths;
  // Failed saves are counted apart, so that they do not push out a rank's good shards.
  std::map<std::pair<int, bool>, int> newer;
  std::set<int> has_best;
  for (size_t i = shards_.size(); i-- > 0;) {
    const v1::SavedShard& shard = shards_[i];
    const bool is_recent = ++newer[{shard.rank(), shard.error().empty()}] <= kShardsKept;
    const v1::TrainingState& state = shard.state();
    const bool is_best = state.has_score() && state.score() == state.best_score() &&
                         has_best.insert(shard.rank()).second;
    if (is_recent || is_best) continue;
    const std::string staged =
        checkpoint::StagedDirectoryOf(directory_, shard.state().position().step());
    for (const v1::CheckpointFile& file : shard.files()) {
      // In an object store, the coordinator may already have committed the file where it is.
      if (!IsUrl(staged)) paths.push_back(JoinPath(staged, file.name()));
    }
    shards_.erase(shards_.begin() + static_cast<int64_t>(i));
  }
  return paths;
}

}  // namespace gradmesh::worker
