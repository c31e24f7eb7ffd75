#include <algorithm>

#include "worker/kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/simd_update.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradmesh::kernels::simd::HWY_NAMESPACE {
namespace {

#include "worker/kernels/cpu/floats.inc"
#include "worker/kernels/update_rules.inc"

template <typename Lanes>
struct SlotsAt {
  HWY_INLINE Floats Get(int slot) const { return lanes.Load(target.slots[slot] + element); }
  HWY_INLINE void Set(int slot, Floats value) const {
    lanes.Store(value, target.slots[slot] + element);
  }

  const UpdateTarget& target;
  int64_t element;
  Lanes lanes;
};

// Holds copies of its settings, which the compiler then knows that no store changes.
template <typename Rule, Phase kPhase>
class Pass {
 public:
  HWY_INLINE Pass(const UpdateStep& step, const UpdateTarget& target)
      : step_(step),
        target_(target),
        preparation_(kPhase == Phase::kMeasureGradient ? UpdateTarget() : target) {
    if (kPhase == Phase::kUpdate && step.rule == kernels::Rule::kLamb)
      step_.learning_rate *= Lamb::TrustRatio(target.step_squares);
  }

  HWY_INLINE Sums Run(Range range) {
    switch (target_.coverage) {
      case Coverage::kDense:
        UpdateRows(range, target_.gradient + range.begin * target_.width);
        break;
      case Coverage::kListedRows:
        UpdateListed(range);
        break;
      case Coverage::kZeroForRest:
        UpdateAll(range);
        break;
    }
    return {SumOfLanes(first_sum_), SumOfLanes(second_sum_)};
  }

 private:
  // A null gradient is zero.
  HWY_INLINE void UpdateRows(Range rows, const float* gradients) {
    const int64_t start = rows.begin * target_.width;
    const bool penalized = target_.l1 != 0 || target_.l2 != 0;
    ForEachVector(rows.size() * target_.width, [&]<typename Lanes>(int64_t at, Lanes lanes) {
      float* weights = target_.weights + start + at;
      Floats weight = lanes.Load(weights);
      Floats gradient = gradients == nullptr ? Floats(0.0f) : lanes.Load(gradients + at);
      const SlotsAt<Lanes> slots = {target_, start + at, lanes};
      if (penalized) {
        const Floats penalty = Penalize(target_.l1, target_.l2, weight, gradient);
        if constexpr (kPhase == Phase::kUpdate) first_sum_ = first_sum_ + penalty;
      }
      preparation_.Apply(weight, gradient);
      if constexpr (kPhase == Phase::kMeasureGradient) {
        first_sum_ = first_sum_ + gradient * gradient;
      } else if constexpr (kPhase == Phase::kMeasureStep) {
        const Floats direction = Lamb::Direction(step_, gradient, slots, /*store=*/false);
        first_sum_ = first_sum_ + weight * weight;
        second_sum_ = second_sum_ + direction * direction;
      } else {
        lanes.Store(Rule::Apply(step_, weight, gradient, slots), weights);
      }
    });
  }

  HWY_INLINE void UpdateListed(Range listed) {
    for (int64_t i = listed.begin; i < listed.end; ++i) {
      if (i + kPrefetchDistance < listed.end) {
        const int64_t ahead = target_.listed_rows[i + kPrefetchDistance] * target_.width;
        PrefetchRow(target_.weights + ahead, target_.width);
        for (const float* slot : target_.slots) {
          if (slot != nullptr) PrefetchRow(slot + ahead, target_.width);
        }
      }
      const int64_t row = target_.listed_rows[i];
      UpdateRows({row, row + 1}, target_.gradient + i * target_.width);
    }
  }

  HWY_INLINE void UpdateAll(Range rows) {
    const int64_t* const listed = target_.listed_rows;
    int64_t i = std::lower_bound(listed, listed + target_.listed_count, rows.begin) - listed;
    for (int64_t row = rows.begin; row < rows.end;) {
      const int64_t next = i < target_.listed_count ? std::min(listed[i], rows.end) : rows.end;
      const Range stretch = {row, row == next ? row + 1 : next};
      UpdateRows(stretch, row == next ? target_.gradient + i++ * target_.width : nullptr);
      row = stretch.end;
    }
  }

  UpdateStep step_;
  const UpdateTarget target_;
  const Preparation preparation_;
  Floats first_sum_ = 0.0f;
  Floats second_sum_ = 0.0f;
};

HWY_FLATTEN Sums Sweep(Phase phase, const UpdateStep& step, const UpdateTarget& target,
                       Range range) {
  if (phase == Phase::kMeasureGradient)
    return Pass<Sgd, Phase::kMeasureGradient>(step, target).Run(range);
  if (phase == Phase::kMeasureStep) return Pass<Lamb, Phase::kMeasureStep>(step, target).Run(range);
  return WithRule(step.rule, [&]<typename Rule>(Rule /*rule*/) {
    return Pass<Rule, Phase::kUpdate>(step, target).Run(range);
  });
}

double Penalty(const float* values, int64_t count, float l1, float l2) {
  Floats sum = 0.0f;
  ForEachVector(count, [&](int64_t at, auto lanes) {
    Floats unused = 0.0f;
    sum = sum + Penalize(l1, l2, lanes.Load(values + at), unused);
  });
  return SumOfLanes(sum);
}

}  // namespace
}  // namespace gradmesh::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradmesh::kernels::simd {

HWY_EXPORT(Sweep);
HWY_EXPORT(Penalty);

Sums Sweep(Phase phase, const UpdateStep& step, const UpdateTarget& target, Range range) {
  return HWY_DYNAMIC_DISPATCH(Sweep)(phase, step, target, range);
}

double Penalty(const float* values, int64_t count, float l1, float l2) {
  return HWY_DYNAMIC_DISPATCH(Penalty)(values, count, l1, l2);
}

}  // namespace gradmesh::kernels::simd
#endif
