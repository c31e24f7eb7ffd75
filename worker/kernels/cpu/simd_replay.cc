#include <algorithm>
#include <type_traits>

#include "hwy/aligned_allocator.h"
#include "worker/kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/simd_replay.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradmesh::kernels::simd::HWY_NAMESPACE {
namespace {

#include "worker/kernels/cpu/floats.inc"
#include "worker/kernels/update_rules.inc"

using Lag = DeferredSteps::Lag;

// Holds copies of as many rows as fit in the L1 cache. Each vector of weights has its optimizer
// state right behind it, and a row is padded with zeros, which no rule changes.
class Tile {
 public:
  explicit Tile(const UpdateTarget& table)
      : arrays_{table.weights, table.state[0], table.state[1], table.state[2]},
        width_(table.width),
        row_floats_(CeilDiv(width_, kLanes) * kLanes * kArrays),
        rows_(std::max<int64_t>(1, kFloats / row_floats_)),
        floats_(hwy::AllocateAligned<float>(rows_ * row_floats_)) {}

  int64_t rows() const { return rows_; }

  HWY_INLINE void Prefetch(int64_t row) const {
    for (const float* array : arrays_) {
      if (array != nullptr) PrefetchRow(array + row * width_, width_);
    }
  }

  template <bool kInward>
  HWY_INLINE void Copy(std::span<const Lag> lags) const {
    for (size_t i = 0; i < lags.size(); ++i) {
      for (int a = 0; a < kArrays && arrays_[a] != nullptr; ++a) {
        float* const row = arrays_[a] + lags[i].row * width_;
        float* const copy = floats_.get() + i * row_floats_ + a * kLanes;
        ForEachVector(width_, [&](int64_t at, auto lanes) {
          if constexpr (kInward) {
            Whole().Store(lanes.Load(row + at), copy + at * kArrays);
          } else {
            lanes.Store(Whole().Load(copy + at * kArrays), row + at);
          }
        });
      }
    }
  }

  // Applies one step to row `i`, and returns its penalties before the step, lane by lane.
  template <typename Rule>
  HWY_INLINE Floats Step(const Pass<Rule, Phase::kUpdate>& pass, int64_t i) const {
    Floats penalty = 0.0f;
    Floats unused = 0.0f;
    float* const row = floats_.get() + i * row_floats_;
    for (float *at = row, *end = row + row_floats_; at < end; at += kArrays * kLanes) {
      Whole().Store(pass.Visit(Whole().Load(at), Floats(0.0f), State{at}, penalty, unused), at);
    }
    return penalty;
  }

 private:
  static constexpr int kArrays = 1 + kMostStateTensors;
  static constexpr int64_t kFloats = 4096;

  struct State {
    HWY_INLINE Floats Get(int index) const { return Whole().Load(weights + (1 + index) * kLanes); }
    HWY_INLINE void Set(int index, Floats value) const {
      Whole().Store(value, weights + (1 + index) * kLanes);
    }

    float* weights;
  };

  const std::array<float*, kArrays> arrays_;
  const int64_t width_;
  const int64_t row_floats_;
  const int64_t rows_;
  const hwy::AlignedFreeUniquePtr<float[]> floats_;
};

// A step goes over all rows of a tile, since one row's steps would have to wait for each other.
template <typename Rule>
HWY_INLINE void ReplayRule(const DeferredSteps::History& history, int64_t steps,
                           std::span<const Lag> all, DeferredSteps::Penalties& penalties) {
  const Tile tile(history[0].second);
  while (!all.empty()) {
    const std::span lags = all.first(std::min<size_t>(tile.rows(), all.size()));
    all = all.subspan(lags.size());
    tile.Copy</*kInward=*/true>(lags);
    const int most_missed = std::ranges::max(lags, {}, &Lag::steps).steps;
    const int64_t next_rows = std::min<int64_t>(tile.rows(), std::ssize(all));
    int64_t fetched = 0;
    for (int missed = most_missed; missed > 0; --missed) {
      for (const int64_t end = fetched + CeilDiv(next_rows - fetched, missed); fetched < end;) {
        tile.Prefetch(all[fetched++].row);
      }
      const int64_t turn = (steps - missed) % DeferredSteps::kMostSteps;
      const auto& [step, target] = history[turn];
      const Pass<Rule, Phase::kUpdate> pass(step, target);
      const bool is_penalized = target.l1 != 0 || target.l2 != 0;
      for (int64_t i = 0; i < std::ssize(lags); ++i) {
        if (lags[i].steps < missed) continue;
        const Floats penalty = tile.Step(pass, i);
        if (is_penalized) penalties[turn].Add(static_cast<float>(SumOfLanes(penalty)));
      }
    }
    tile.Copy</*kInward=*/false>(lags);
  }
}

HWY_FLATTEN void Replay(const DeferredSteps::History& history, int64_t steps,
                        std::span<const Lag> lags, DeferredSteps::Penalties& penalties) {
  WithRule(history[0].first.rule, [&]<typename Rule>(Rule /*rule*/) {
    ReplayRule<Rule>(history, steps, lags, penalties);
  });
}

}  // namespace
}  // namespace gradmesh::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradmesh::kernels::simd {

HWY_EXPORT(Replay);

void Replay(const DeferredSteps::History& history, int64_t steps,
            std::span<const DeferredSteps::Lag> lags, DeferredSteps::Penalties& penalties) {
  HWY_DYNAMIC_DISPATCH(Replay)(history, steps, lags, penalties);
}

}  // namespace gradmesh::kernels::simd
#endif
