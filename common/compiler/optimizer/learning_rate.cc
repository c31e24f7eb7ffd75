#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/compiler/optimizer/settings.h"
#include "common/job/reflection.h"

namespace gradmesh {
namespace {

// `done` counts the steps since the warm-up.
double Decayed(const v1::Schedule& schedule, double peak, double done) {
  double share = done / NumberIn(KindOptions(schedule), "decay_steps");
  switch (schedule.kind_case()) {
    case v1::Schedule::kCosineDecay: {
      const double cosine = (1 + std::cos(std::numbers::pi * std::min(share, 1.0))) / 2;
      return peak * std::lerp(schedule.cosine_decay().alpha(), 1.0, cosine);
    }
    case v1::Schedule::kExponentialDecay: {
      const auto& decay = schedule.exponential_decay();
      return peak * std::pow(decay.decay_rate(), decay.staircase() ? std::floor(share) : share);
    }
    case v1::Schedule::kPolynomialDecay: {
      const auto& decay = schedule.polynomial_decay();
      share = decay.cycle() ? share / std::max(1.0, std::ceil(share)) : std::min(share, 1.0);
      return std::lerp(decay.end_learning_rate(), peak, std::pow(1 - share, decay.power()));
    }
    case v1::Schedule::kPiecewiseConstantDecay: {
      const auto& boundaries = schedule.piecewise_constant_decay().boundaries();
      return schedule.piecewise_constant_decay().values(
          std::ranges::lower_bound(boundaries, static_cast<int64_t>(done)) - boundaries.begin());
    }
    case v1::Schedule::kWarmup:
    case v1::Schedule::KIND_NOT_SET:
      break;
  }
  return peak;
}

}  // namespace

double LearningRateAt(const v1::OptimizerSpec& optimizer, int64_t step) {
  const double peak = NumberIn(KindOptions(optimizer), "learning_rate");
  if (!optimizer.has_schedule()) return peak;
  const auto done = static_cast<double>(step - 1);
  const double warmup = NumberIn(KindOptions(optimizer.schedule()), "warmup_steps");
  return done < warmup ? peak * done / warmup : Decayed(optimizer.schedule(), peak, done - warmup);
}

}  // namespace gradmesh
