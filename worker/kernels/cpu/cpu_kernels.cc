// Cuts each kernel's work into chunks and spreads them over threads. Chunks do not depend on the
// number of threads, and their sums are added in order.

#include <algorithm>
#include <vector>

#include "absl/functional/function_ref.h"
#include "hwy/targets.h"
#include "worker/kernels/cpu/parallel.h"
#include "worker/kernels/cpu/simd.h"
#include "worker/kernels/kernels.h"

namespace gradmesh::kernels {
namespace {

// Calls body(global position, local position, count), in parallel, for contiguous runs that cover
// `part`.
void ForEachRun(const Runs& part, absl::FunctionRef<void(int64_t, int64_t, int64_t)> body) {
  ParallelFor(Chunks(part.count() * part.length(), 1), [&](Range range) {
    for (int64_t at = range.begin; at < range.end;) {
      const int64_t within = at % part.length();
      const int64_t count = std::min(part.length() - within, range.end - at);
      body(part.Start(at / part.length()) + within, at, count);
      at += count;
    }
  });
}

class Cpu final : public Kernels {
 public:
  void GatherRows(Stream /*stream*/, const float* source, int64_t width, const int64_t* rows,
                  int64_t count, float* out) const override {
    ParallelFor(Chunks(count, width),
                [&](Range range) { simd::GatherRows(source, width, rows, range, out); });
  }

  void SumRows(Stream /*stream*/, const float* source, int64_t width, const Segments& segments,
               float* out) const override {
    if (segments.count == 0) return;
    ParallelFor(Chunks(segments.count, width * CeilDiv(segments.entries, segments.count)),
                [&](Range range) { simd::SumRows(source, width, segments, range, out); });
  }

  void Fill(Stream /*stream*/, const Distribution& distribution, uint64_t key, const Runs& part,
            float* out) const override {
    ForEachRun(part, [&](int64_t first, int64_t at, int64_t count) {
      simd::Fill(distribution, key, first, count, out + at);
    });
  }

  void Dropout(Stream /*stream*/, float rate, uint64_t key, const Runs& part, const float* in,
               float* out) const override {
    ForEachRun(part, [&](int64_t first, int64_t at, int64_t count) {
      simd::Dropout(rate, key, first, count, in + at, out + at);
    });
  }

  void MeasureGradients(Stream /*stream*/, std::span<const UpdateTarget> targets) const override {
    for (const UpdateTarget& target : targets) {
      *target.gradient_squares += RunPhase(Phase::kMeasureGradient, {}, target)[0];
    }
  }

  void MeasureSteps(Stream /*stream*/, const UpdateStep& step,
                    std::span<const UpdateTarget> targets) const override {
    for (const UpdateTarget& target : targets) {
      const simd::Sums squares = RunPhase(Phase::kMeasureStep, step, target);
      for (const int i : {0, 1}) target.step_squares[i] += squares[i];
    }
  }

  void Update(Stream /*stream*/, const UpdateStep& step,
              std::span<const UpdateTarget> targets) const override {
    for (const UpdateTarget& target : targets) {
      const double penalty = RunPhase(Phase::kUpdate, step, target)[0];
      if (target.penalty != nullptr) *target.penalty += penalty;
    }
  }

  void AddPenalty(Stream /*stream*/, const float* values, int64_t count, float l1, float l2,
                  double* sum) const override {
    *sum += ParallelSum(Chunks(count, 1), [&](Range range) {
      return simd::Sums{simd::Penalty(values + range.begin, range.size(), l1, l2)};
    })[0];
  }

  void CountNonFinite(Stream /*stream*/, const float* values, int64_t count,
                      double* sum) const override {
    *sum += ParallelSum(Chunks(count, 1), [&](Range range) {
      return simd::Sums{simd::NonFinite(values + range.begin, range.size())};
    })[0];
  }

 private:
  static simd::Sums RunPhase(Phase phase, const UpdateStep& step, const UpdateTarget& whole) {
    const UpdateTarget target = CoveredIn(phase, whole);
    const bool listed = target.coverage == Coverage::kListedRows;
    return ParallelSum(Chunks(listed ? target.listed_count : target.rows, target.width),
                       [&](Range range) { return simd::RunPhase(phase, step, target, range); });
  }

  static simd::Sums ParallelSum(const Chunks& chunks, absl::FunctionRef<simd::Sums(Range)> body) {
    std::vector<simd::Sums> parts(chunks.size());
    ParallelFor(chunks.size(), [&](int64_t chunk) {
      const FlushDenormals flush;
      parts[chunk] = body(chunks[chunk]);
    });
    simd::Sums total = {};
    for (const simd::Sums& part : parts) total = {total[0] + part[0], total[1] + part[1]};
    return total;
  }
};

}  // namespace

void AvoidAvx512() { hwy::DisableTargets(HWY_AVX2 - 1); }

const Kernels& CpuKernels() {
  static const Kernels* const kernels = new Cpu;
  return *kernels;
}

}  // namespace gradmesh::kernels
