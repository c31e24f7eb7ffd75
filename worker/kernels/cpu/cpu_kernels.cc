// Cuts each kernel's work into chunks and spreads them over threads. Chunks do not depend on the
// number of threads, and their sums are added in order.

#include <xmmintrin.h>

#include <algorithm>
#include <vector>

#include "absl/functional/function_ref.h"
#include "worker/kernels/cpu/simd.h"
#include "worker/kernels/kernels.h"

namespace gradmesh::kernels {
namespace {

// Enough work to be worth a thread, and few enough terms to sum in float32.
constexpr int64_t kChunkElements = 16384;

// Moments that decay turn denormal, and arithmetic on those is many times slower.
class FlushDenormals {
 public:
  FlushDenormals() { _mm_setcsr(saved_ | kFlushToZero | kDenormalsAreZero); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000;
  static constexpr unsigned kDenormalsAreZero = 0x40;

  const unsigned saved_ = _mm_getcsr();
};

// `count` items of `item_elements` each, in chunks.
class Chunks {
 public:
  Chunks(int64_t count, int64_t item_elements)
      : items_(count),
        chunk_items_(std::max<int64_t>(1, kChunkElements / std::max<int64_t>(1, item_elements))) {}

  int64_t size() const { return CeilDiv(items_, chunk_items_); }
  Range operator[](int64_t chunk) const {
    return {chunk * chunk_items_, std::min(items_, (chunk + 1) * chunk_items_)};
  }

 private:
  int64_t items_;
  int64_t chunk_items_;
};

void ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> body) {
  if (count <= 2) {
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
#pragma omp parallel for schedule(static)
  for (int64_t i = 0; i < count; ++i) body(i);
}

void ParallelFor(const Chunks& chunks, absl::FunctionRef<void(Range)> body) {
  ParallelFor(chunks.size(), [&](int64_t chunk) { body(chunks[chunk]); });
}

// Calls body(global position, local position, count) for stretches that cover `part`.
void ParallelFor(const Runs& part, absl::FunctionRef<void(int64_t, int64_t, int64_t)> body) {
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
    ParallelFor(part, [&](int64_t first, int64_t at, int64_t count) {
      simd::Fill(distribution, key, first, count, out + at);
    });
  }

  void Dropout(Stream /*stream*/, float rate, uint64_t key, const Runs& part, const float* in,
               float* out) const override {
    ParallelFor(part, [&](int64_t first, int64_t at, int64_t count) {
      simd::Dropout(rate, key, first, count, in + at, out + at);
    });
  }

  void MeasureGradients(Stream /*stream*/, std::span<const UpdateTarget> targets) const override {
    for (const UpdateTarget& target : targets) {
      *target.gradient_squares += Sweep(Phase::kMeasureGradient, {}, target)[0];
    }
  }

  void MeasureSteps(Stream /*stream*/, const UpdateStep& step,
                    std::span<const UpdateTarget> targets) const override {
    for (const UpdateTarget& target : targets) {
      const simd::Sums squares = Sweep(Phase::kMeasureStep, step, target);
      for (const int i : {0, 1}) target.step_squares[i] += squares[i];
    }
  }

  void Update(Stream /*stream*/, const UpdateStep& step,
              std::span<const UpdateTarget> targets) const override {
    for (const UpdateTarget& target : targets) {
      const double penalty = Sweep(Phase::kUpdate, step, target)[0];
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
  static simd::Sums Sweep(Phase phase, const UpdateStep& step, const UpdateTarget& whole) {
    const UpdateTarget target = CoveredIn(phase, whole);
    const bool listed = target.coverage == Coverage::kListedRows;
    return ParallelSum(Chunks(listed ? target.listed_count : target.rows, target.width),
                       [&](Range range) { return simd::Sweep(phase, step, target, range); });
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

const Kernels& CpuKernels() {
  static const Kernels* const kernels = new Cpu;
  return *kernels;
}

}  // namespace gradmesh::kernels
