#include "coordinator/attempt_watch.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "common/job/failure.h"

namespace gradmesh::coordinator {
namespace {

constexpr absl::Duration kRecordsWait = absl::Seconds(1);
constexpr absl::Duration kFreshStatus = absl::Seconds(2);
// For a rank's process to appear, which may have to load LibTorch from a slow disk.
constexpr absl::Duration kLaunchTimeout = absl::Minutes(10);
// In hang timeouts: how long ranks may take to connect, and a stall may last without an alert.
constexpr int kSlowness = 4;
constexpr absl::Duration kActivityWindow = absl::Seconds(5);
// In its first step, a rank on a GPU connects NCCL and loads kernels, which would swamp the times
// of all its other steps. The report after the second step is the first to have all of that behind
// it.
constexpr int64_t kWarmUpSteps = 2;
constexpr size_t kMostRanksNamed = 4;

auto Progress(const v1::RankStatus& status) {
  return std::tuple(status.phase(), status.step(), status.collectives(), status.transfers(),
                    status.is_waiting(), status.reading().rows());
}

AttemptWatch::Verdict Hang(const std::string& message, std::string worker_id = "") {
  return {ToFailure(absl::DeadlineExceededError(message)), v1::Outcome::HOST, std::move(worker_id),
          cause::kHang};
}

v1::RankActivity Since(const v1::RankActivity& then, v1::RankActivity now) {
  now.set_steps(now.steps() - then.steps());
  now.set_data_seconds(now.data_seconds() - then.data_seconds());
  now.set_compute_seconds(now.compute_seconds() - then.compute_seconds());
  now.set_exchange_seconds(now.exchange_seconds() - then.exchange_seconds());
  now.set_update_seconds(now.update_seconds() - then.update_seconds());
  now.set_evaluation_seconds(now.evaluation_seconds() - then.evaluation_seconds());
  now.set_checkpoint_seconds(now.checkpoint_seconds() - then.checkpoint_seconds());
  now.set_bytes_sent(now.bytes_sent() - then.bytes_sent());
  return now;
}

}  // namespace

std::vector<std::string> AttemptWatch::Hear(const std::string& worker_id,
                                            const v1::AttemptReport& report, absl::Time now) {
  const auto is_its = [&](int rank) {
    return rank >= 0 && rank < ranks() && WorkerOf(rank).id() == worker_id;
  };
  std::vector<std::string> warnings;
  has_trained_ |= !report.records().empty();
  for (const v1::RankStatus& status : report.statuses()) {
    if (!is_its(status.rank())) continue;
    const auto [entry, is_new] = statuses_.try_emplace(status.rank());
    if (is_new || Progress(status) != Progress(entry->second.status)) {
      moved_ = now;
      has_alerted_ = false;
    }
    if (status.warning() != entry->second.status.warning()) {
      warnings.push_back(absl::StrCat(NameOfRank(status.rank()), " ", status.warning()));
    }
    has_trained_ |= status.phase() != v1::RankStatus::STARTING;
    Heard& heard = entry->second;
    if (IsOnGpus() && heard.older.steps() < kWarmUpSteps) {
      heard.older = heard.newer = status.activity();
      heard.marked = now;
    } else if (now - heard.marked >= kActivityWindow &&
               status.activity().steps() > heard.newer.steps()) {
      heard.older = std::exchange(heard.newer, status.activity());
      heard.marked = now;
    }
    heard.status = status;
    heard.when = now;
  }
  for (const v1::SavedShard& shard : report.saved()) {
    const int64_t step = shard.state().position().step();
    if (is_its(shard.rank()) && step > settled_step_) {
      drafts_[step].try_emplace(shard.rank(), shard);
    }
  }
  if (is_its(0)) {
    for (const v1::Daemon& daemon : report.daemons()) daemons_[daemon.address()] = daemon;
  }
  for (const v1::Outcome& outcome : report.outcomes()) {
    if (!is_its(outcome.rank())) continue;
    has_all_records_ |= outcome.rank() == 0;
    if (!outcome.has_failure()) {
      successes_.try_emplace(outcome.rank(), outcome);
      continue;
    }
    Verdict verdict = {outcome.failure(), outcome.blame(),
                       outcome.blame() == v1::Outcome::EXCHANGE ? "" : worker_id};
    if (outcome.blame() == v1::Outcome::DEATH) verdict.cause = cause::kRankDied;
    if (outcome.blame() <= v1::Outcome::HOST) {
      verdict.failure.set_message(
          absl::StrCat(NameOfRank(outcome.rank()), ": ", outcome.failure().message()));
    }
    Blame(std::move(verdict), now);
  }
  return warnings;
}

void AttemptWatch::NoteLoss(const std::string& worker_id, const std::string& what, absl::Time now) {
  for (int rank = 0; rank < ranks(); ++rank) {
    if (WorkerOf(rank).id() == worker_id && !successes_.contains(rank)) {
      return Blame(
          {.failure = ToFailure(absl::UnavailableError(what)), .cause = cause::kWorkerLost}, now);
    }
  }
}

void AttemptWatch::Postpone(absl::Duration gap) {
  for (absl::Time* time : {&started_, &moved_, &failing_since_}) *time += gap;
}

std::optional<AttemptWatch::Verdict> AttemptWatch::Judge(const Roster& roster,
                                                         absl::Time now) const {
  if (!first_cause_) return FindHang(roster, now);
  // Ranks often fail together, and the first may be ahead of rank 0 with its last records.
  if (first_cause_->blame == v1::Outcome::JOB && !has_all_records_ &&
      now - failing_since_ < kRecordsWait) {
    return std::nullopt;
  }
  // Any worker may know a deeper cause, be one, or have the last shards of a checkpoint.
  Verdict verdict = *first_cause_;
  for (const v1::WorkerInfo& worker : record_->attempt().workers()) {
    if (roster.HasReportedSince(worker.id(), failing_since_)) continue;
    if (!roster.IsSilent(worker.id(), now)) return std::nullopt;
    if (verdict.blame < v1::Outcome::HOST) {
      verdict = Hang(NameOf(worker) + " has stopped answering");
      verdict.cause = cause::kWorkerLost;
    }
  }
  return verdict;
}

std::optional<std::string> AttemptWatch::TakeAlert(absl::Time now) {
  const absl::Duration limit =
      kSlowness * absl::Seconds(record_->job().spec().recovery().hang_timeout());
  if (!record_->has_train() || now - moved_ <= limit || std::exchange(has_alerted_, true)) {
    return std::nullopt;
  }
  return absl::StrCat("nothing has moved for ", absl::FormatDuration(limit),
                      ", but it may only be slow: ", DescribeStall());
}

std::vector<v1::RankActivity> AttemptWatch::RecentActivity() const {
  std::vector<v1::RankActivity> recent;
  for (const auto& [rank, heard] : statuses_) {
    const v1::RankActivity& latest = heard.status.activity();
    if (latest.steps() > heard.older.steps()) recent.push_back(Since(heard.older, latest));
  }
  if (std::ssize(recent) < ranks()) recent.clear();
  return recent;
}

const v1::ReadProgress* AttemptWatch::reading() const {
  const auto first = statuses_.find(0);
  const bool has_one = first != statuses_.end() && first->second.status.has_reading();
  return has_one ? &first->second.status.reading() : nullptr;
}

const v1::Daemon* AttemptWatch::DaemonFor(const std::string& address) const {
  const auto found = daemons_.find(address);
  return found == daemons_.end() ? nullptr : &found->second;
}

std::map<int64_t, std::vector<const v1::SavedShard*>> AttemptWatch::ReadyDrafts() const {
  std::map<int64_t, std::vector<const v1::SavedShard*>> ready;
  for (const auto& [step, shards] : drafts_) {
    if (std::ssize(shards) < ranks()) continue;
    for (const auto& [rank, shard] : shards) ready[step].push_back(&shard);
  }
  return ready;
}

void AttemptWatch::Settle(int64_t step) {
  settled_step_ = std::max(settled_step_, step);
  drafts_.erase(drafts_.begin(), drafts_.upper_bound(step));
}

std::string AttemptWatch::NameOfRank(int rank) const {
  return absl::StrCat("rank ", rank, " of ", NameOf(WorkerOf(rank)));
}

void AttemptWatch::Blame(Verdict verdict, absl::Time now) {
  if (!first_cause_) failing_since_ = now;
  if (!first_cause_ || verdict.blame > first_cause_->blame) first_cause_ = std::move(verdict);
}

std::optional<AttemptWatch::Verdict> AttemptWatch::FindHang(const Roster& roster,
                                                            absl::Time now) const {
  bool all_wait = std::ssize(successes_) < ranks();
  bool is_starting = false;
  bool is_in_step = false;
  for (int rank = 0; rank < ranks(); ++rank) {
    if (successes_.contains(rank)) continue;
    const auto heard = statuses_.find(rank);
    if (heard == statuses_.end()) {
      if (now - started_ <= kLaunchTimeout) return std::nullopt;
      return Hang(absl::StrCat(NameOfRank(rank), " did not start within ",
                               absl::FormatDuration(kLaunchTimeout)),
                  WorkerOf(rank).id());
    }
    // One that is silent is its worker's to name, or else its worker is the roster's.
    if (now - heard->second.when > kFreshStatus || roster.IsSilent(WorkerOf(rank).id(), now)) {
      return std::nullopt;
    }
    const v1::RankStatus& status = heard->second.status;
    all_wait &= status.is_waiting();
    // NCCL makes its connections when they are first used.
    is_starting |=
        status.phase() == v1::RankStatus::STARTING || (IsOnGpus() && status.step() == first_step_);
    is_in_step |= status.phase() == v1::RankStatus::TRAINING && !status.is_waiting();
  }
  const v1::RecoverySpec& recovery = record_->job().spec().recovery();
  const absl::Duration hang_timeout =
      absl::Seconds(recovery.hang_timeout()) * (is_starting ? kSlowness : 1);
  if (all_wait && now - moved_ > hang_timeout) {
    return Hang(absl::StrCat("all ranks have waited for each other for ",
                             absl::FormatDuration(hang_timeout),
                             ", as when the network between them is cut: ", DescribeStall()));
  }
  if (is_in_step && recovery.has_step_timeout() &&
      now - moved_ > absl::Seconds(recovery.step_timeout())) {
    return Hang(absl::StrCat("a step has stood still for longer than recovery.step_timeout: ",
                             DescribeStall()));
  }
  return std::nullopt;
}

// The ranks that the others wait for, or else whom each waits for.
std::string AttemptWatch::DescribeStall() const {
  std::vector<std::string> busy;
  std::vector<std::string> waiting;
  for (int rank = 0; rank < ranks(); ++rank) {
    if (successes_.contains(rank)) continue;
    const v1::RankStatus status =
        statuses_.contains(rank) ? statuses_.at(rank).status : v1::RankStatus();
    if (!status.is_waiting()) {
      busy.push_back(absl::StrCat(NameOfRank(rank), " is ",
                                  absl::AsciiStrToLower(v1::RankStatus::Phase_Name(status.phase())),
                                  " after step ", status.step()));
      continue;
    }
    const bool is_known =
        status.has_awaited_rank() && status.awaited_rank() >= 0 && status.awaited_rank() < ranks();
    waiting.push_back(absl::StrCat(NameOfRank(rank), " waits in exchange ", status.collectives(),
                                   is_known ? " for " + NameOfRank(status.awaited_rank()) : ""));
  }
  std::vector<std::string>& named = busy.empty() ? waiting : busy;
  named.resize(std::min(named.size(), kMostRanksNamed));
  return absl::StrJoin(named, "; ");
}

}  // namespace gradmesh::coordinator
