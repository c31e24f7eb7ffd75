#include "worker/rank/checkpoint/checkpointer.h"

#include <omp.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/checkpoint/folder.h"
#include "common/job/failure.h"
#include "worker/rank/exceptions.h"

namespace gradmesh::rank {
namespace {

constexpr absl::Duration kFirstRetryDelay = absl::Seconds(2);
constexpr absl::Duration kLongestRetryDelay = absl::Minutes(5);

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

absl::Status Checkpointer::Start(const v1::TrainingState& state, std::vector<StatePart> parts) {
  if (context_.plan().streams_checkpoints()) return SaveNow(state, std::move(parts)).status();
  GM_RETURN_IF_ERROR(Collect(/*wait=*/true));
  KeepOurs(parts);
  // The snapshot's buffers are reused, since faulting in fresh pages would cost more than the copy.
  snapshot_.resize(parts.size());
  Download last;
  for (size_t i = 0; i < parts.size(); ++i) {
    last = context_.device().StartCopy(parts[i].values, snapshot_[i]);
    parts[i].values = snapshot_[i];
  }
  GM_RETURN_IF_ERROR(context_.Await(last).status());
  writing_ = std::async(std::launch::async, [this, state, parts = std::move(parts)] {
    omp_set_num_threads(1);  // The other threads are left to training.
    return Write(state, parts);
  });
  return absl::OkStatus();
}

absl::StatusOr<bool> Checkpointer::SaveNow(const v1::TrainingState& state,
                                           std::vector<StatePart> parts) {
  GM_RETURN_IF_ERROR(Collect(/*wait=*/true));
  KeepOurs(parts);
  GM_RETURN_IF_ERROR(HandleResult(Write(state, parts)));
  return !has_failed();
}

absl::Status Checkpointer::Collect(bool wait) {
  if (!is_writing() ||
      (!wait && writing_.wait_for(std::chrono::seconds(0)) != std::future_status::ready)) {
    return absl::OkStatus();
  }
  return HandleResult(writing_.get());
}

absl::Duration Checkpointer::idle_time() const {
  return is_writing() ? absl::ZeroDuration()
                      : absl::FromChrono(std::chrono::steady_clock::now() - idle_since_);
}

absl::Status Checkpointer::Write(const v1::TrainingState& state,
                                 const std::vector<StatePart>& parts) const {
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
  return status;
}

absl::Status Checkpointer::WriteFiles(const std::string& directory,
                                      const std::vector<StatePart>& parts,
                                      v1::SavedShard& shard) const {
  std::vector<checkpoint::Piece> pieces;
  pieces.reserve(parts.size());
  for (const StatePart& part : parts) pieces.push_back(part.piece);
  at::Tensor host;
  const auto read = [&](size_t i, Range bytes) -> absl::StatusOr<std::string_view> {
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

absl::Status Checkpointer::HandleResult(const absl::Status& written) {
  idle_since_ = std::chrono::steady_clock::now();
  retry_delay_ = written.ok() ? absl::ZeroDuration()
                              : std::clamp(2 * retry_delay_, kFirstRetryDelay, kLongestRetryDelay);
  return IsJobsOwnFault(written) ? written : absl::OkStatus();
}

}  // namespace gradmesh::rank
