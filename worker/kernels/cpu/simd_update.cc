#include <algorithm>
#include <type_traits>

#include "worker/kernels/bfloat16_state.h"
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
struct StateAt {
  HWY_INLINE Floats Get(int index) const { return lanes.Load(target.state[index] + element); }
  HWY_INLINE void Set(int index, Floats value) const {
    lanes.Store(value, target.state[index] + element);
  }

  const UpdateTarget& target;
  int64_t element;
  Lanes lanes;
};

// These two are not inlined, since a call costs little beside the rounding.
HWY_NOINLINE Floats GetBFloat16(const BFloat16State& state, int index, int64_t element,
                                int64_t count) {
  HWY_ALIGN float values[kLanes] = {};
  LoadBFloat16(state, index, element, count, values);
  return hn::Load(Tag(), values);
}

HWY_NOINLINE void SetBFloat16(const BFloat16State& state, int index, int64_t element, int64_t count,
                              Floats value) {
  HWY_ALIGN float values[kLanes];
  hn::Store(value.lanes, Tag(), values);
  StoreBFloat16(state, index, element, count, values);
}

template <typename Lanes>
struct BFloat16StateAt {
  HWY_INLINE Floats Get(int index) const {
    return GetBFloat16(target.bfloat16_state, index, element, lanes.count);
  }
  HWY_INLINE void Set(int index, Floats value) const {
    SetBFloat16(target.bfloat16_state, index, element, lanes.count, value);
  }

  const UpdateTarget& target;
  int64_t element;
  Lanes lanes;
};

// Runs one phase of one rule over a range of a target's rows.
template <typename Rule, Phase kPhase, bool kBFloat16State>
class PhaseRunner {
 public:
  HWY_INLINE PhaseRunner(const UpdateStep& step, const UpdateTarget& target)
      : target_(target), pass_(step, target) {}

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
    ForEachVector(rows.size() * target_.width, [&]<typename Lanes>(int64_t at, Lanes lanes) {
      float* weights = target_.weights + start + at;
      const Floats gradient = gradients == nullptr ? Floats(0.0f) : lanes.Load(gradients + at);
      using State = std::conditional_t<kBFloat16State, BFloat16StateAt<Lanes>, StateAt<Lanes>>;
      const Floats weight = pass_.Visit(lanes.Load(weights), gradient,
                                        State{target_, start + at, lanes}, first_sum_, second_sum_);
      if constexpr (kPhase == Phase::kUpdate) lanes.Store(weight, weights);
    });
  }

  HWY_INLINE void UpdateListed(Range listed) {
    for (int64_t i = listed.begin; i < listed.end; ++i) {
      if (i + kPrefetchDistance < listed.end) {
        const int64_t ahead = target_.listed_rows[i + kPrefetchDistance] * target_.width;
        PrefetchRow(target_.weights + ahead, target_.width);
        for (const float* tensor : target_.state) {
          if (tensor != nullptr) PrefetchRow(tensor + ahead, target_.width);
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
      const Range run = {row, row == next ? row + 1 : next};
      UpdateRows(run, row == next ? target_.gradient + i++ * target_.width : nullptr);
      row = run.end;
    }
  }

  const UpdateTarget target_;
  const Pass<Rule, kPhase> pass_;
  Floats first_sum_ = 0.0f;
  Floats second_sum_ = 0.0f;
};

HWY_FLATTEN Sums RunPhase(Phase phase, const UpdateStep& step, const UpdateTarget& target,
                          Range range) {
  if (phase == Phase::kMeasureGradient) {
    return PhaseRunner<Sgd, Phase::kMeasureGradient, false>(step, target).Run(range);
  }
  return WithStateType(step, [&]<typename IsBFloat16>(IsBFloat16 /*is_bfloat16*/) {
    if (phase == Phase::kMeasureStep) {
      return PhaseRunner<Lamb, Phase::kMeasureStep, IsBFloat16::value>(step, target).Run(range);
    }
    return WithRule(step.rule, [&]<typename Rule>(Rule /*rule*/) {
      return PhaseRunner<Rule, Phase::kUpdate, IsBFloat16::value>(step, target).Run(range);
    });
  });
}

template <typename Term>
HWY_INLINE double SumOf(Term term, const float* values, int64_t count) {
  Floats sum = 0.0f;
  ForEachVector(count, [&](int64_t at, auto lanes) { sum = sum + term(lanes.Load(values + at)); });
  return SumOfLanes(sum);
}

double Penalty(const float* values, int64_t count, float l1, float l2) {
  return SumOf(PenaltyTerm{l1, l2}, values, count);
}

double NonFinite(const float* values, int64_t count) {
  return SumOf(NonFiniteTerm(), values, count);
}

}  // namespace
}  // namespace gradmesh::kernels::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradmesh::kernels::simd {

HWY_EXPORT(RunPhase);
HWY_EXPORT(Penalty);
HWY_EXPORT(NonFinite);

Sums RunPhase(Phase phase, const UpdateStep& step, const UpdateTarget& target, Range range) {
  return HWY_DYNAMIC_DISPATCH(RunPhase)(phase, step, target, range);
}

double Penalty(const float* values, int64_t count, float l1, float l2) {
  return HWY_DYNAMIC_DISPATCH(Penalty)(values, count, l1, l2);
}

double NonFinite(const float* values, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(NonFinite)(values, count);
}

}  // namespace gradmesh::kernels::simd
#endif
