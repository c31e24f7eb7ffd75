// Cuts each kernel's work into chunks and spreads them over threads. Chunks do not depend on the
// number of threads, and their sums are added in order.

#include <algorithm>
#include <vector>

#include <numeric>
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
    const std::vector<simd::Sums> squares = RunPhase(Phase::kMeasureGradient, {}, targets);
    for (size_t t = 0; t < targets.size(); ++t) *targets[t].gradient_squares += squares[t][0];
  }

  void MeasureSteps(Stream /*stream*/, const UpdateStep& step,
                    std::span<const UpdateTarget> targets) const override {
    const std::vector<simd::Sums> squares = RunPhase(Phase::kMeasureStep, step, targets);
    for (size_t t = 0; t < targets.size(); ++t) {
      for (const int i : {0, 1}) targets[t].step_squares[i] += squares[t][i];
    }
  }

  void Update(Stream /*stream*/, const UpdateStep& step,
              std::span<const UpdateTarget> targets) const override {
    const std::vector<simd::Sums> penalties = RunPhase(Phase::kUpdate, step, targets);
    for (size_t t = 0; t < targets.size(); ++t) {
      if (targets[t].penalty != nullptr) *targets[t].penalty += penalties[t][0];
    }
  }

  void AddPenalty(Stream /*stream*/, const float* values, int64_t count, float l1, float l2,
                  double* sum) const override {
    *sum += ParallelSum(count, [&](Range range) {
      return simd::Penalty(values + range.begin, range.size(), l1, l2);
    });
  }

  void CountNonFinite(Stream /*stream*/, const float* values, int64_t count,
                      double* sum) const override {
    *sum += ParallelSum(
        count, [&](Range range) { return simd::NonFinite(values + range.begin, range.size()); });
  }

 private:
  // The chunks of all targets share one parallel loop, so that many small tables keep all threads
  // busy too.
  static std::vector<simd::Sums> RunPhase(Phase phase, const UpdateStep& step,
                                          std::span<const UpdateTarget> targets) {
    struct Work {
      size_t target;
      Range rows;
      simd::Sums sums;
    };
    std::vector<Work> work;
    int64_t elements = 0;
    for (size_t t = 0; t < targets.size(); ++t) {
      const UpdateTarget target = CoveredIn(phase, targets[t]);
      const int64_t rows =
          target.coverage == Coverage::kListedRows ? target.listed_count : target.rows;
      const Chunks chunks(rows, target.width);
      for (int64_t chunk = 0; chunk < chunks.size(); ++chunk) work.push_back({t, chunks[chunk]});
      elements += rows * target.width;
    }
    const auto run = [&](int64_t i) {
      const FlushDenormals flush;
      work[i].sums =
          simd::RunPhase(phase, step, CoveredIn(phase, targets[work[i].target]), work[i].rows);
    };
    ParallelFor(std::ssize(work), run, Chunks(elements, 1).size() > 2 ? 1 : std::ssize(work));
    std::vector<simd::Sums> totals(targets.size());
    for (const Work& each : work) {
      for (const int i : {0, 1}) totals[each.target][i] += each.sums[i];
    }
    return totals;
  }

  static double ParallelSum(int64_t count, absl::FunctionRef<double(Range)> body) {
    const Chunks chunks(count, 1);
    std::vector<double> parts(chunks.size());
    ParallelFor(chunks.size(), [&](int64_t chunk) {
      const FlushDenormals flush;
      parts[chunk] = body(chunks[chunk]);
    });
    return std::accumulate(parts.begin(), parts.end(), 0.0);
  }
};

}  // namespace

void AvoidAvx512() { hwy::DisableTargets(HWY_AVX2 - 1); }

const Kernels& CpuKernels() {
  static const Kernels* const kernels = new Cpu;
  return *kernels;
}

}  // namespace gradmesh::kernels
