#include "worker/kernels/cpu/deferred_steps.h"

#include <omp.h>

#include "worker/kernels/cpu/parallel.h"
#include "worker/kernels/cpu/simd.h"

namespace gradmesh::kernels {

UpdateTarget DeferredSteps::Defer(const UpdateStep& step, UpdateTarget target) {
  const std::span listed(target.listed_rows, target.listed_count);
  CatchUp(listed);
  partial_penalties_.resize(std::max<size_t>(partial_penalties_.size(), omp_get_max_threads()));
  const int64_t turn = steps_++ % kMostSteps;
  history_[turn] = {step, target};
  // The norm's memory does not outlast the step, and clipping would only scale zeros.
  history_[turn].second.clip_norm = 0;
  for (const int64_t row : listed) taken_[row] = steps_;
  CatchUpSlice(EvenShare(target.rows, kMostSteps, turn));
  Complete(steps_ - kMostSteps + 1);
  target.coverage = Coverage::kListedRows;
  return target;
}

void DeferredSteps::CatchUp(std::span<const int64_t> rows) {
  if (complete_steps_ == steps_) return;
  std::vector<Lag> lags;
  lags.reserve(rows.size());
  for (const int64_t row : rows) Claim(row, lags);
  ParallelFor(Chunks(std::ssize(lags), history_[0].second.width),
              [&](Range part) { Replay(std::span(lags).subspan(part.begin, part.size())); });
}

void DeferredSteps::CatchUpAll() {
  if (complete_steps_ == steps_) return;
  CatchUpSlice({0, std::ssize(taken_)});
  Complete(steps_);
}

void DeferredSteps::CatchUpSlice(Range rows) {
  ParallelFor(Chunks(rows.size(), history_[0].second.width), [&](Range part) {
    std::vector<Lag> lags;
    lags.reserve(part.size());
    for (int64_t i = part.begin; i < part.end; ++i) Claim(rows.begin + i, lags);
    Replay(lags);
  });
}

void DeferredSteps::Claim(int64_t row, std::vector<Lag>& lags) {
  const auto missed = static_cast<uint8_t>(steps_ - std::exchange(taken_[row], steps_));
  if (missed > 0) lags.push_back({row, missed});
}

void DeferredSteps::Replay(std::span<const Lag> lags) {
  const FlushDenormals flush;
  simd::Replay(history_, steps_, lags, partial_penalties_[omp_get_thread_num()]);
}

void DeferredSteps::Complete(int64_t steps) {
  for (; complete_steps_ < steps; ++complete_steps_) {
    ExactSum sum;
    for (Penalties& part : partial_penalties_) {
      sum.Add(std::exchange(part[complete_steps_ % kMostSteps], {}));
    }
    penalties_.push_back(sum.Total());
  }
}

}  // namespace gradmesh::kernels
