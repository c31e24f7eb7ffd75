#include "coordinator/jobs/attempt_watch.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "common/job/failure.h"

namespace gradmesh::coordinator {
namespace {

// A failed job waits this long for rank 0's last metrics.
constexpr absl::Duration kRecordsWait = absl::Seconds(1);
constexpr absl::Duration kFreshStatus = absl::Seconds(2);
// A rank's process has this long to appear, since it may have to load LibTorch from a slow disk.
constexpr absl::Duration kLaunchTimeout = absl::Minutes(10);
// Ranks may take this many hang timeouts to connect, and a stall may last as long without an alert.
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

AttemptWatch::Diagnosis Hang(const std::string& message, std::string worker_id = "") {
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

bool AttemptWatch::RunsOn(int rank, const std::string& worker_id) const {
  return rank >= 0 && rank < ranks() && WorkerOf(rank).id() == worker_id;
}

std::vector<std::string> AttemptWatch::Observe(const std::string& worker_id,
                                               const v1::AttemptReport& report, absl::Time now) {
  std::vector<std::string> warnings;
  has_trained_ |= !report.records().empty();
  for (const v1::RankStatus& status : report.statuses()) {
    if (!RunsOn(status.rank(), worker_id)) continue;
    const auto [entry, is_new] = statuses_.try_emplace(status.rank());
    if (is_new || Progress(status) != Progress(entry->second.status)) {
      moved_ = now;
      has_alerted_ = false;
    }
    if (status.warning() != entry->second.status.warning()) {
      warnings.push_back(absl::StrCat(NameOfRank(status.rank()), " ", status.warning()));
    }
    has_trained_ |= status.phase() != v1::RankStatus::STARTING;
    RankState& state = entry->second;
    if (IsOnGpus() && state.older.steps() < kWarmUpSteps) {
      state.older = state.newer = status.activity();
      state.marked = now;
    } else if (now - state.marked >= kActivityWindow &&
               status.activity().steps() > state.newer.steps()) {
      state.older = std::exchange(state.newer, status.activity());
      state.marked = now;
    }
    state.status = status;
    state.when = now;
  }
  for (const v1::Outcome& outcome : report.outcomes()) {
    if (!RunsOn(outcome.rank(), worker_id)) continue;
    has_all_records_ |= outcome.rank() == 0;
    if (outcome.has_failure()) NoteFailure(outcome, now);
  }
  return warnings;
}

void AttemptWatch::NoteSuccess(const std::shared_ptr<const v1::Outcome>& outcome) {
  successes_.try_emplace(outcome->rank(), outcome);
}

void AttemptWatch::NoteFailure(const v1::Outcome& outcome, absl::Time now) {
  Diagnosis diagnosis = {
      outcome.failure(), outcome.blame(),
      outcome.blame() == v1::Outcome::EXCHANGE ? "" : WorkerOf(outcome.rank()).id()};
  if (outcome.blame() == v1::Outcome::DEATH) diagnosis.cause = cause::kRankDied;
  if (outcome.blame() <= v1::Outcome::HOST) {
    diagnosis.failure.set_message(
        absl::StrCat(NameOfRank(outcome.rank()), ": ", outcome.failure().message()));
  }
  Blame(std::move(diagnosis), now);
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

std::optional<AttemptWatch::Diagnosis> AttemptWatch::Diagnose(const WorkerRegistry& workers,
                                                              absl::Time now) const {
  if (!root_cause_) return FindHang(workers, now);
  // Ranks often fail together, and the first may be ahead of rank 0 with its last records.
  if (root_cause_->blame == v1::Outcome::JOB && !has_all_records_ &&
      now - failing_since_ < kRecordsWait) {
    return std::nullopt;
  }
  // Any worker may know a deeper cause, be one, or have the last shards of a checkpoint.
  Diagnosis diagnosis = *root_cause_;
  for (const v1::WorkerInfo& worker : record_->attempt().workers()) {
    if (workers.HasReportedSince(worker.id(), failing_since_)) continue;
    if (!workers.IsSilent(worker.id(), now)) return std::nullopt;
    if (diagnosis.blame < v1::Outcome::HOST) {
      diagnosis = Hang(NameOf(worker) + " has stopped answering");
      diagnosis.cause = cause::kWorkerLost;
    }
  }
  return diagnosis;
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
  for (const auto& [rank, state] : statuses_) {
    const v1::RankActivity& latest = state.status.activity();
    if (latest.steps() > state.older.steps()) recent.push_back(Since(state.older, latest));
  }
  if (std::ssize(recent) < ranks()) recent.clear();
  return recent;
}

const v1::ReadProgress* AttemptWatch::reading() const {
  const auto first = statuses_.find(0);
  const bool has_one = first != statuses_.end() && first->second.status.has_reading();
  return has_one ? &first->second.status.reading() : nullptr;
}

std::string AttemptWatch::NameOfRank(int rank) const {
  return absl::StrCat("rank ", rank, " of ", NameOf(WorkerOf(rank)));
}

void AttemptWatch::Blame(Diagnosis diagnosis, absl::Time now) {
  if (!root_cause_) failing_since_ = now;
  if (!root_cause_ || diagnosis.blame > root_cause_->blame) root_cause_ = std::move(diagnosis);
}

std::optional<AttemptWatch::Diagnosis> AttemptWatch::FindHang(const WorkerRegistry& workers,
                                                              absl::Time now) const {
  bool all_wait = std::ssize(successes_) < ranks();
  bool is_starting = false;
  bool is_in_step = false;
  for (int rank = 0; rank < ranks(); ++rank) {
    if (successes_.contains(rank)) continue;
    const auto state = statuses_.find(rank);
    if (state == statuses_.end()) {
      if (now - started_ <= kLaunchTimeout) return std::nullopt;
      return Hang(absl::StrCat(NameOfRank(rank), " did not start within ",
                               absl::FormatDuration(kLaunchTimeout)),
                  WorkerOf(rank).id());
    }
    // A silent rank is no hang: its worker reports it, or the WorkerRegistry reports the worker.
    if (now - state->second.when > kFreshStatus || workers.IsSilent(WorkerOf(rank).id(), now)) {
      return std::nullopt;
    }
    const v1::RankStatus& status = state->second.status;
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

// Names the ranks that the others wait for or, if all are waiting, whom each waits for.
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
