#ifndef GRADMESH_WORKER_KERNELS_GRID_OPTIMIZER_H_
#define GRADMESH_WORKER_KERNELS_GRID_OPTIMIZER_H_

#include <cmath>
#include <type_traits>

#include "worker/kernels/bfloat16_state.h"
#include "worker/kernels/grid/sums.h"
#include "worker/kernels/update.h"

// The optimizer's fused GPU kernels, which handle many variables in one launch.
namespace gradmesh::kernels::grid {

#include "worker/kernels/update_rules.inc"

GM_HOST_DEVICE int64_t CoveredElements(const UpdateTarget& target) {
  const bool listed = target.coverage == Coverage::kListedRows;
  return (listed ? target.listed_count : target.rows) * target.width;
}

// Returns where the sums of a phase go, or null if it has none.
GM_HOST_DEVICE double* DestinationOf(Phase phase, const UpdateTarget& target) {
  if (phase == Phase::kMeasureGradient) return target.gradient_squares;
  if (phase == Phase::kMeasureStep) return target.step_squares;
  return target.l1 != 0 || target.l2 != 0 ? target.penalty : nullptr;
}

// Finds the weight and the gradient of each covered element of one chunk.
class Locator {
 public:
  struct Place {
    int64_t element;
    const float* gradient;  // Null stands for a gradient of zero.
  };

  GM_HOST_DEVICE Locator(const UpdateTarget& target, Range chunk) : target_(target) {
    if (target.coverage != Coverage::kZeroForRest) return;
    // This leaves each element only a few rows to search among.
    const Range all = {0, target.listed_count};
    listed_ = {LowerBound(target.listed_rows, all, chunk.begin / target.width),
               LowerBound(target.listed_rows, all, CeilDiv(chunk.end, target.width))};
  }

  GM_HOST_DEVICE Place Find(int64_t covered) const {
    if (target_.coverage == Coverage::kDense) return {covered, target_.gradient + covered};
    const int64_t row = covered / target_.width;
    const int64_t column = covered - row * target_.width;
    if (target_.coverage == Coverage::kListedRows) {
      return {target_.listed_rows[row] * target_.width + column, target_.gradient + covered};
    }
    const int64_t i = LowerBound(target_.listed_rows, listed_, row);
    const bool is_listed = i < listed_.end && target_.listed_rows[i] == row;
    return {covered, is_listed ? target_.gradient + i * target_.width + column : nullptr};
  }

  // Returns whether a wide Pack is always aligned, and lies within one row where rows matter.
  GM_HOST_DEVICE bool AllowsWidePacks() const {
    static_assert(kMostStateTensors == 3);
    return (target_.coverage == Coverage::kDense || target_.width % kLanes == 0) &&
           AreAligned(target_.weights, target_.gradient, target_.state[0], target_.state[1],
                      target_.state[2]);
  }

 private:
  const UpdateTarget& target_;
  Range listed_;
};

template <typename V>
struct StateAt {
  GM_HOST_DEVICE V Get(int index) const { return V::Load(target.state[index] + element); }
  GM_HOST_DEVICE void Set(int index, V value) const { value.Store(target.state[index] + element); }

  const UpdateTarget& target;
  int64_t element;
};

template <typename V>
struct BFloat16StateAt {
  static constexpr int kCount = sizeof(V) / sizeof(float);

  GM_HOST_DEVICE V Get(int index) const {
    V value;
    LoadBFloat16(target.bfloat16_state, index, element, kCount, value.lanes);
    return value;
  }
  GM_HOST_DEVICE void Set(int index, V value) const {
    StoreBFloat16(target.bfloat16_state, index, element, kCount, value.lanes);
  }

  const UpdateTarget& target;
  int64_t element;
};

template <typename Rule, Phase kPhase, bool kBFloat16State>
struct OptimizerKernel {
  using Shared = SumsOfThreads;

  template <typename Block>
  GM_HOST_DEVICE void operator()(const Block& block) const {
    const int t = blocks.TargetOf(block.index());
    const UpdateTarget& target = targets[t];
    const Range chunk = BlockChunks(CoveredElements(target)).Of(block.index() - blocks.first[t]);
    const Locator locator(target, chunk);
    const Pass<Rule, kPhase> pass(step, target);
    const bool reads_weights =
        kPhase != Phase::kMeasureGradient || target.l1 != 0 || target.l2 != 0;
    Sums* const partial = DestinationOf(kPhase, target) ? &partials[block.index()] : nullptr;
    SumOverThreads(block, partial, [&](int thread) {
      Sums sums = {};
      ForEachPack(chunk, thread, locator.AllowsWidePacks(), [&](int64_t covered, auto pack) {
        using V = decltype(pack);
        using State = std::conditional_t<kBFloat16State, BFloat16StateAt<V>, StateAt<V>>;
        const Locator::Place place = locator.Find(covered);
        V first = 0.0f;
        V second = 0.0f;
        const V weight =
            pass.Visit(reads_weights ? V::Load(target.weights + place.element) : V(0.0f),
                       place.gradient == nullptr ? V(0.0f) : V::Load(place.gradient),
                       State{target, place.element}, first, second);
        if (kPhase == Phase::kUpdate) weight.Store(target.weights + place.element);
        if (partial != nullptr) Add(sums, {first.Sum(), second.Sum()});
      });
      return sums;
    });
  }

  UpdateStep step;
  BlocksOfTargets blocks;
  UpdateTarget targets[kMostTargets];
  Sums* partials;
};

// Sums term(Pack) over one array.
template <typename Term>
struct SumArray {
  using Shared = SumsOfThreads;

  template <typename Block>
  GM_HOST_DEVICE void operator()(const Block& block) const {
    const Range chunk = BlockChunks(count).Of(block.index());
    SumOverThreads(block, &partials[block.index()], [&](int thread) {
      Sums sums = {};
      ForEachPack(chunk, thread, AreAligned(values), [&](int64_t at, auto pack) {
        sums.first += term(decltype(pack)::Load(values + at)).Sum();
      });
      return sums;
    });
  }

  Term term;
  const float* values;
  int64_t count;
  Sums* partials;
};

}  // namespace gradmesh::kernels::grid

#endif  // GRADMESH_WORKER_KERNELS_GRID_OPTIMIZER_H_
