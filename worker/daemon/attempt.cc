#include "worker/daemon/attempt.h"

#include <algorithm>
#include <csignal>

#include "absl/log/log.h"
#include "common/job/failure.h"
#include "common/storage/job_files.h"

namespace gradmesh::worker {
namespace {

constexpr int kMostRecordsInReport = 20'000;
// mpirun ends by itself soon after its ranks, and only then removes its shared memory.
constexpr absl::Duration kGraceBeforeTerm = absl::Milliseconds(500);
constexpr absl::Duration kGraceBeforeKill = absl::Seconds(5);

}  // namespace

Attempt::Attempt(v1::Assignment assignment, std::string worker_name)
    : assignment_(std::move(assignment)),
      worker_name_(std::move(worker_name)),
      must_launch_(!assignment_.lease_addresses().empty()) {
  for (const int rank : assignment_.ranks()) ranks_[rank];
}

std::string Attempt::GpuOf(int rank) const {
  const auto position = std::ranges::find(assignment_.ranks(), rank) - assignment_.ranks().begin();
  return position < assignment_.gpus_size() ? assignment_.gpus(static_cast<int>(position)) : "";
}

absl::Status Attempt::Attach(const v1::RankMessage::Hello& hello) {
  const auto found = ranks_.find(hello.rank());
  if (is_retired() || found == ranks_.end() || found->second.process != nullptr) {
    return absl::FailedPreconditionError("the attempt has ended, or does not expect this rank");
  }
  GM_ASSIGN_OR_RETURN(found->second.process, Process::Open(hello.pid()));
  return absl::OkStatus();
}

void Attempt::Receive(int rank, const v1::RankMessage& message) {
  records_.insert(records_.end(), message.records().begin(), message.records().end());
  if (!message.has_outcome() || ranks_.at(rank).outcome) return;
  ranks_.at(rank).outcome = message.outcome();
  finishing_order_.push_back(rank);
}

void Attempt::Detach(int rank) {
  Fail(rank,
       absl::StrCat("died without a word: it crashed, or was killed, as for lack of memory; see  ",
                    job_files::RankLog(task().directory(), rank)));
}

void Attempt::Retire(absl::Time now) {
  if (is_retired()) return;
  retired_at_ = now;
  must_launch_ = false;
  for (const auto& [number, rank] : ranks_) {
    const bool exits_by_itself = rank.outcome && !rank.outcome->has_failure();
    if (rank.process != nullptr && !exits_by_itself) rank.process->Signal(SIGKILL);
  }
}

bool Attempt::Supervise(const Launcher& launcher, absl::Time now) {
  if (std::exchange(must_launch_, false)) {
    const absl::Status status = Launch(launcher);
    if (!status.ok()) Fail(0, absl::StrCat("could not start: ", status.message()));
    return !status.ok();
  }
  if (is_retired() && now - *retired_at_ > kGraceBeforeKill) {
    launcher_.reset();
    for (const auto& [number, rank] : ranks_) {
      if (rank.process != nullptr) rank.process->Signal(SIGKILL);
    }
  }
  if (launcher_ == nullptr) return false;
  const std::optional<std::string> ending = launcher_->Ending();
  if (!ending) {
    if (is_retired() && !asked_to_end_ && now - *retired_at_ > kGraceBeforeTerm) {
      launcher_->process().Signal(SIGTERM);
      asked_to_end_ = true;
    }
    return false;
  }
  launcher_.reset();
  // A rank that had its lease has spoken for itself, or its lease has broken.
  for (const auto& [number, rank] : ranks_) {
    if (rank.process != nullptr) continue;
    Fail(number, absl::StrCat("could not start: its launcher ", *ending, ". ",
                              LastWords(job_files::LauncherLog(task().directory()))));
  }
  return true;
}

bool Attempt::IsGone() const {
  return is_retired() && launcher_ == nullptr && std::ranges::all_of(ranks_, [](const auto& entry) {
           const auto& process = entry.second.process;
           return process == nullptr || process->AwaitEnd(absl::ZeroDuration());
         });
}

v1::AttemptReport Attempt::Report() const {
  v1::AttemptReport report;
  *report.mutable_attempt() = task().attempt();
  report.set_slots(assignment_.ranks_size());
  *report.mutable_gpus() = assignment_.gpus();
  if (is_retired()) return report;
  const int64_t count = std::min<int64_t>(kMostRecordsInReport, std::ssize(records_));
  report.set_first_record(first_record_);
  report.mutable_records()->Add(records_.begin(), records_.begin() + count);
  if (count < std::ssize(records_)) return report;
  for (const int rank : finishing_order_) *report.add_outcomes() = *ranks_.at(rank).outcome;
  return report;
}

void Attempt::Acknowledge(int64_t records) {
  for (; first_record_ < records && !records_.empty(); ++first_record_) records_.pop_front();
}

absl::Status Attempt::Launch(const Launcher& launcher) {
  LOG(INFO) << "starting attempt " << task().attempt().number() << " of job "
            << task().attempt().job();
  GM_RETURN_IF_ERROR(LocalFileSystem().MakeDirectories(task().directory()));
  GM_ASSIGN_OR_RETURN(launcher_, Child::Start(launcher.CommandFor(assignment_)));
  return absl::OkStatus();
}

void Attempt::Fail(int rank, std::string_view message) {
  v1::RankMessage failed;
  failed.mutable_outcome()->set_rank(rank);
  failed.mutable_outcome()->set_vanished(ranks_.at(rank).process != nullptr);
  *failed.mutable_outcome()->mutable_failure() = ToFailure(absl::AbortedError(
      absl::StrCat("rank ", rank, " on worker ", Quoted(worker_name_), " ", message)));
  Receive(rank, failed);
}

}  // namespace gradmesh::worker
