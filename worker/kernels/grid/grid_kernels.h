#ifndef GRADMESH_WORKER_KERNELS_GRID_GRID_KERNELS_H_
#define GRADMESH_WORKER_KERNELS_GRID_GRID_KERNELS_H_

#include <algorithm>

#include "worker/kernels/grid/optimizer.h"
#include "worker/kernels/grid/random.h"
#include "worker/kernels/grid/rows.h"
#include "worker/kernels/kernels.h"

namespace gradmesh::kernels::grid {

// Implements Kernels by launching the kernels of this folder, on CUDA or on a test double. A
// Launcher offers:
//   Launch(stream, blocks, kernel)  runs a kernel on at least one block
//   Scratch(stream)                 returns kScratchSums of Sums, which only that stream uses
template <typename Launcher>
class GridKernels final : public Kernels {
 public:
  void GatherRows(Stream stream, const float* source, int64_t width, const int64_t* rows,
                  int64_t count, float* out) const override {
    Launch(stream, BlockChunks(count * width).blocks(), RowGather{source, width, rows, count, out});
  }

  void SumRows(Stream stream, const float* source, int64_t width, const Segments& segments,
               float* out) const override {
    const auto launch = [&](const auto& kernel) { Launch(stream, kernel.blocks(), kernel); };
    if (width % kLanes == 0 && AreAligned(source, out)) {
      launch(RowSum<kLanes>(source, width, segments, out));
    } else {
      launch(RowSum<1>(source, width, segments, out));
    }
  }

  void Fill(Stream stream, const Distribution& distribution, uint64_t key, const Runs& part,
            float* out) const override {
    const MapByPosition<FillMap> kernel = {{distribution, key}, part, nullptr, out};
    Launch(stream, kernel.chunks().blocks(), kernel);
  }

  void Dropout(Stream stream, float rate, uint64_t key, const Runs& part, const float* in,
               float* out) const override {
    const MapByPosition<DropoutMap> kernel = {{rate, key}, part, in, out};
    Launch(stream, kernel.chunks().blocks(), kernel);
  }

  void MeasureGradients(Stream stream, std::span<const UpdateTarget> targets) const override {
    LaunchPhase<Sgd, Phase::kMeasureGradient, false>(stream, {}, targets);
  }

  void MeasureSteps(Stream stream, const UpdateStep& step,
                    std::span<const UpdateTarget> targets) const override {
    WithStateType(step, [&](auto is_bfloat16) {
      this->template LaunchPhase<Lamb, Phase::kMeasureStep, decltype(is_bfloat16)::value>(
          stream, step, targets);
    });
  }

  void Update(Stream stream, const UpdateStep& step,
              std::span<const UpdateTarget> targets) const override {
    WithStateType(step, [&](auto is_bfloat16) {
      WithRule(step.rule, [&](auto rule) {
        this->template LaunchPhase<decltype(rule), Phase::kUpdate, decltype(is_bfloat16)::value>(
            stream, step, targets);
      });
    });
  }

  void AddPenalty(Stream stream, const float* values, int64_t count, float l1, float l2,
                  double* sum) const override {
    AddUp(stream, PenaltyTerm{l1, l2}, values, count, sum);
  }

  void CountNonFinite(Stream stream, const float* values, int64_t count,
                      double* sum) const override {
    AddUp(stream, NonFiniteTerm(), values, count, sum);
  }

 private:
  template <typename Kernel>
  void Launch(Stream stream, int64_t blocks, const Kernel& kernel) const {
    if (blocks > 0) launcher_.Launch(stream, blocks, kernel);
  }

  template <typename Rule, Phase kPhase, bool kBFloat16State>
  void LaunchPhase(Stream stream, const UpdateStep& step,
                   std::span<const UpdateTarget> targets) const {
    for (size_t first = 0; first < targets.size(); first += kMostTargets) {
      OptimizerKernel<Rule, kPhase, kBFloat16State> kernel = {
          .step = step, .partials = launcher_.Scratch(stream)};
      FoldPartials fold = {.partials = kernel.partials};
      for (size_t i = 0; i < kMostTargets && first + i < targets.size(); ++i) {
        kernel.targets[i] = CoveredIn(kPhase, targets[first + i]);
        kernel.blocks.Append(BlockChunks(CoveredElements(kernel.targets[i])).blocks());
        fold.destinations[i] = DestinationOf(kPhase, kernel.targets[i]);
      }
      fold.blocks = kernel.blocks;
      Launch(stream, kernel.blocks.total(), kernel);
      Fold(stream, fold, /*has_second=*/kPhase == Phase::kMeasureStep);
    }
  }

  template <typename Term>
  void AddUp(Stream stream, Term term, const float* values, int64_t count, double* sum) const {
    Sums* const partials = launcher_.Scratch(stream);
    FoldPartials fold = {.destinations = {sum}, .partials = partials};
    fold.blocks.Append(BlockChunks(count).blocks());
    Launch(stream, fold.blocks.total(), SumArray<Term>{term, values, count, partials});
    Fold(stream, fold, /*has_second=*/false);
  }

  void Fold(Stream stream, FoldPartials fold, bool has_second) const {
    if (std::ranges::count(fold.destinations, nullptr) == kMostTargets) return;
    fold.totals = launcher_.Scratch(stream) + (kScratchSums - kMostTargets);
    Launch(stream, fold.blocks.count, fold);
    Launch(stream, 1, AddTotals{fold, has_second});
  }

  mutable Launcher launcher_;
};

}  // namespace gradmesh::kernels::grid

#endif  // GRADMESH_WORKER_KERNELS_GRID_GRID_KERNELS_H_
