#include "worker/rank/checkpoint/checkpointer.h"

#include <omp.h>

#include <algorithm>
#include <array>
#include <chrono>

#include "absl/log/absl_log.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/folder.h"
#include "common/job/failure.h"
#include "worker/rank/exceptions.h"

namespace gradmesh::rank {
namespace {

// Returns the time on a clock that is never set.
absl::Time SteadyNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

void KeepOurs(std::vector<StatePart>& parts) {
  std::erase_if(parts, [](const StatePart& part) { return !part.is_ours_to_save; });
}

bool IsFinite(const at::Tensor& host) {
  const at::Tensor floats = host.to(at::kFloat);
  double non_finite = 0;
  kernels::CpuKernels().CountNonFinite({}, DataOf<float>(floats), floats.numel(), &non_finite);
  return non_finite == 0;
}

}  // namespace

absl::Status Checkpointer::Begin(const std::vector<StatePart>& parts) {
  std::array<double, 1> bytes = {};
  for (const StatePart& part : parts) {
    if (part.is_ours_to_save) bytes[0] += static_cast<double>(part.values.nbytes());
  }
  GM_RETURN_IF_ERROR(MaxOverRanks(bytes));
  schedule_.emplace(task_.spec().checkpoint(), static_cast<int64_t>(bytes[0]), SteadyNow());
  ABSL_LOG_IF(INFO, schedule_->is_automatic()) << absl::StrFormat(
      "the first checkpoint is due in %.0f s", absl::ToDoubleSeconds(schedule_->interval()));
  return absl::OkStatus();
}

absl::Status Checkpointer::Start(const v1::TrainingState& state, std::vector<StatePart> parts) {
  if (context_.plan().streams_checkpoints()) return SaveNow(state, std::move(parts)).status();
  GM_RETURN_IF_ERROR(Settle(schedule_->patience()));
  has_postponed_ = open_.has_value();
  if (has_postponed_) {
    // A failed save has had a warning of its own.
    if (writing_.valid() && !schedule_->has_failed()) {
      reporter_.Warn(
          "is still writing a checkpoint, and the storage does not respond; training goes on, and "
          "the next checkpoint is postponed until that write ends");
    }
    return absl::OkStatus();
  }
  open_ = OpenSave{.step = state.position().step(), .start = SteadyNow()};
  KeepOurs(parts);
  // The snapshot's buffers are reused, since faulting in fresh pages would cost more than the copy.
  snapshot_.resize(parts.size());
  Download last;
  for (size_t i = 0; i < parts.size(); ++i) {
    last = context_.device().StartCopy(parts[i].values, snapshot_[i]);
    parts[i].values = snapshot_[i];
  }
  GM_RETURN_IF_ERROR(context_.Await(last).status());
  open_->own.stall = SteadyNow() - open_->start;
  last_progress_ = absl::ToUnixNanos(SteadyNow());
  writing_ = std::async(std::launch::async, [this, state, parts = std::move(parts)] {
    omp_set_num_threads(1);  // The other threads are left to training.
    return Write(state, parts);
  });
  return absl::OkStatus();
}

absl::StatusOr<bool> Checkpointer::SaveNow(const v1::TrainingState& state,
                                           std::vector<StatePart> parts) {
  GM_RETURN_IF_ERROR(Flush());
  has_postponed_ = false;
  open_ = OpenSave{.step = state.position().step(), .start = SteadyNow()};
  KeepOurs(parts);
  GM_RETURN_IF_ERROR(HandleResult(Write(state, parts)));
  open_->own.stall = open_->own.cost;
  GM_RETURN_IF_ERROR(Flush());
  return !schedule_->has_failed();
}

absl::StatusOr<bool> Checkpointer::Poll() {
  GM_RETURN_IF_ERROR(Settle(absl::ZeroDuration()));
  // After a failure, the schedule's retry takes the place of the postponed save.
  return has_postponed_ && !open_.has_value() && !schedule_->has_failed();
}

bool Checkpointer::IsDue() const { return !open_.has_value() && schedule_->IsDue(SteadyNow()); }

absl::Status Checkpointer::Settle(absl::Duration patience) {
  if (!open_.has_value()) return absl::OkStatus();
  if (writing_.valid() && AwaitWrite(patience)) GM_RETURN_IF_ERROR(HandleResult(writing_.get()));
  std::array<double, 4> worst = {writing_.valid() ? 1.0 : 0.0, open_->own.has_failed ? 1.0 : 0.0,
                                 absl::ToDoubleSeconds(open_->own.cost),
                                 absl::ToDoubleSeconds(open_->own.stall)};
  GM_RETURN_IF_ERROR(MaxOverRanks(worst));
  const auto [is_writing, has_failed, cost, stall] = worst;
  if (is_writing > 0) return absl::OkStatus();
  schedule_->Record(
      {.has_failed = has_failed > 0, .cost = absl::Seconds(cost), .stall = absl::Seconds(stall)},
      SteadyNow());
  ABSL_LOG_IF(INFO, schedule_->is_automatic()) << absl::StrFormat(
      "the checkpoint of step %d %s %.3f s, of which training waited %.3f s; the next is due in "
      "%.0f s",
      open_->step, has_failed > 0 ? "failed after" : "took", cost, stall,
      absl::ToDoubleSeconds(schedule_->interval()));
  open_.reset();
  return absl::OkStatus();
}

bool Checkpointer::AwaitWrite(absl::Duration patience) const {
  while (true) {
    const absl::Duration left =
        std::clamp(absl::FromUnixNanos(last_progress_.load()) + patience - SteadyNow(),
                   absl::ZeroDuration(), absl::Seconds(1));
    if (writing_.wait_for(absl::ToChronoNanoseconds(left)) == std::future_status::ready) {
      return true;
    }
    if (left == absl::ZeroDuration()) return false;
  }
}

absl::Status Checkpointer::HandleResult(const Written& written) {
  open_->own.has_failed = !written.status.ok();
  open_->own.cost = written.end - open_->start;
  return IsJobsOwnFault(written.status) ? written.status : absl::OkStatus();
}

Checkpointer::Written Checkpointer::Write(const v1::TrainingState& state,
                                          const std::vector<StatePart>& parts) {
  v1::SavedShard shard;
  shard.set_rank(context_.rank());
  *shard.mutable_state() = state;
  const std::string directory =
      checkpoint::StagedDirectoryOf(task_.directory(), state.position().step());
  absl::Status status = Guarded([&] { return WriteFiles(directory, parts, shard); });
  if (!status.ok()) {
    // The files that were finished are removed at once, since the disk may be full.
    shard.set_error(Printable(status.message()));
    for (const v1::CheckpointFile& file : shard.files()) {
      if (!file.name().empty()) files_.RemoveAll(JoinPath(directory, file.name())).IgnoreError();
    }
  }
  if (!IsJobsOwnFault(status)) reporter_.Report(shard);
  return {std::move(status), SteadyNow()};
}

absl::Status Checkpointer::WriteFiles(const std::string& directory,
                                      const std::vector<StatePart>& parts, v1::SavedShard& shard) {
  std::vector<checkpoint::Piece> pieces;
  pieces.reserve(parts.size());
  for (const StatePart& part : parts) pieces.push_back(part.piece);
  at::Tensor host;
  const auto read = [&](size_t i, Range bytes) -> absl::StatusOr<std::string_view> {
    last_progress_ = absl::ToUnixNanos(SteadyNow());
    const int64_t unit = parts[i].values.element_size();
    host = parts[i].values.narrow(0, bytes.begin / unit, bytes.size() / unit);
    if (!host.is_cpu()) {
      GM_ASSIGN_OR_RETURN(host, context_.ToHost(host));
    }
    if (parts[i].must_be_finite && !IsFinite(host)) {
      return absl::OutOfRangeError(absl::StrCat("step ", shard.state().position().step(),
                                                " has left ", Quoted(pieces[i].tensor),
                                                " not finite; lower the learning rate"));
    }
    return std::string_view(static_cast<const char*>(host.const_data_ptr()), bytes.size());
  };
  if (!pieces.empty()) {
    GM_ASSIGN_OR_RETURN(*shard.add_files(),
                        checkpoint::WriteShard(files_, directory, context_.rank(), pieces, read));
  }
  for (const auto& [name, contents] : description_) {
    GM_ASSIGN_OR_RETURN(*shard.add_files(),
                        checkpoint::WritePlainFile(files_, directory, name, contents));
  }
  return absl::OkStatus();
}

absl::Status Checkpointer::MaxOverRanks(std::span<double> values) const {
  return context_.host_world().AllReduce({}, values.data(), std::ssize(values),
                                         comm::Type::kFloat64, comm::Reduction::kMax);
}

}  // namespace gradmesh::rank
