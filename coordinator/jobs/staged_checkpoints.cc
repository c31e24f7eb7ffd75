#include "coordinator/jobs/staged_checkpoints.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kCommitRetry = absl::Seconds(2);

// Returns the steps of the newest `keep` checkpoints, and of the first with the best score.
std::set<int64_t> StepsToKeep(const std::vector<v1::Checkpoint>& oldest_first, int keep) {
  std::set<int64_t> steps;
  const v1::Checkpoint* best = nullptr;
  size_t left = oldest_first.size();
  for (const v1::Checkpoint& checkpoint : oldest_first) {
    if (left-- <= keep) steps.insert(checkpoint.step());
    if (checkpoint.has_score() && (!best || checkpoint.score() > best->score())) best = &checkpoint;
  }
  if (best != nullptr) steps.insert(best->step());
  return steps;
}

const v1::SavedShard* FindFailedShard(
    const std::map<int, std::shared_ptr<const v1::SavedShard>>& shards) {
  for (const auto& [rank, shard] : shards) {
    if (!shard->error().empty()) return shard.get();
  }
  return nullptr;
}

}  // namespace

void StagedCheckpoints::Add(const v1::SavedShard& shard) {
  const int64_t step = shard.state().position().step();
  if (step <= resolved_step_) return;
  std::shared_ptr<const v1::SavedShard>& kept = by_step_[step][shard.rank()];
  if (kept == nullptr) kept = std::make_shared<const v1::SavedShard>(shard);
}

void StagedCheckpoints::CommitNext(JobTable& jobs, Effects& effects, absl::Time now) {
  if (is_committing_ || now < next_commit_ || !HasComplete()) return;
  const v1::Job& job = record_->job();
  // A checkpoint that would be removed at once is not worth its commit.
  std::vector<v1::Checkpoint> all(job.checkpoints().begin(), job.checkpoints().end());
  std::vector<int64_t> complete;
  for (const auto& [step, shards] : by_step_) {
    if (!IsComplete(shards)) continue;
    complete.push_back(step);
    if (FindFailedShard(shards) != nullptr) continue;
    all.emplace_back().set_step(step);
    if (shards.at(0)->state().has_score()) all.back().set_score(shards.at(0)->state().score());
  }
  const std::set<int64_t> wanted = StepsToKeep(all, job.spec().checkpoint().keep());

  for (const int64_t step : complete) {
    const Shards& shards = by_step_.at(step);
    if (const v1::SavedShard* failed = FindFailedShard(shards)) {
      jobs.Warn(job.id(),
                absl::StrCat("rank ", failed->rank(), " could not save the checkpoint of step ",
                             step, "; training goes on, and it will try again: ", failed->error()));
    } else if (wanted.contains(step)) {
      Effects::Commit commit = {task_->attempt(), step, task_, record_->program_fingerprint()};
      for (const auto& [rank, shard] : shards) commit.shards.push_back(shard);
      effects.commits.push_back(std::move(commit));
      is_committing_ = true;
      return;
    }
    Resolve(step, effects);
  }
}

void StagedCheckpoints::Committed(int64_t step, const absl::Status& status, Effects& effects,
                                  absl::Time now) {
  is_committing_ = false;
  if (!status.ok() && !absl::IsDataLoss(status)) {
    if (!IsOutage(status)) ++failures_;
    next_commit_ = now + kCommitRetry;
    return;
  }
  failures_ = 0;
  if (status.ok()) last_commit_ = now;
  Resolve(step, effects);
}

bool StagedCheckpoints::HasComplete() const {
  return std::ranges::any_of(by_step_, [&](const auto& entry) { return IsComplete(entry.second); });
}

bool StagedCheckpoints::IsComplete(const Shards& shards) const {
  return std::ssize(shards) == record_->attempt().workers_size();
}

void StagedCheckpoints::Resolve(int64_t step, Effects& effects) {
  resolved_step_ = std::max(resolved_step_, step);
  by_step_.erase(by_step_.begin(), by_step_.upper_bound(step));
  effects.discards.push_back({task_->attempt(), step});
}

bool AddCommitted(const v1::Checkpoint& checkpoint, v1::Job& job, Effects& effects) {
  std::vector<v1::Checkpoint> all(job.checkpoints().begin(), job.checkpoints().end());
  // After a restart, workers report again the checkpoints that were committed just before it.
  if (std::ranges::count(all, checkpoint.step(), &v1::Checkpoint::step) > 0) return false;
  all.insert(std::ranges::upper_bound(all, checkpoint.step(), {}, &v1::Checkpoint::step),
             checkpoint);
  const std::set<int64_t> wanted = StepsToKeep(all, job.spec().checkpoint().keep());
  job.clear_checkpoints();
  for (const v1::Checkpoint& each : all) {
    if (wanted.contains(each.step())) {
      *job.add_checkpoints() = each;
    } else {
      effects.removals.push_back({job.id(), each.directory()});
    }
  }
  return true;
}

}  // namespace gradmesh::coordinator
