#include "common/compiler/layers/initializers.h"

#include <cmath>

#include "common/base/box.h"

namespace gradmesh {
namespace {

// This is the standard deviation of a unit normal that is truncated at -2 and 2.
constexpr double kTruncatedDeviation = 0.87962566103423978;

v1::Fill MakeFill(v1::Fill::Draw draw, double offset, double scale) {
  v1::Fill fill;
  fill.set_draw(draw);
  fill.set_offset(offset);
  fill.set_scale(scale);
  return fill;
}

v1::Fill Constant(double value) { return MakeFill(v1::Fill::DRAW_UNSPECIFIED, value, 0); }

v1::Fill UniformWithVariance(double variance) {
  return MakeFill(v1::Fill::UNIFORM, 0, std::sqrt(3 * variance));
}

v1::Fill NormalWithVariance(double variance) {
  return MakeFill(v1::Fill::TRUNCATED_NORMAL, 0, std::sqrt(variance) / kTruncatedDeviation);
}

}  // namespace

v1::Fill FillOf(const v1::Initializer& initializer, std::span<const int64_t> shape) {
  // Dimensions before the last two are a receptive field.
  const auto elements = static_cast<double>(Product(shape));
  const double fan_in = shape.size() < 2 ? elements : elements / shape.back();
  const double fan_out = shape.size() < 2 ? elements : elements / shape[shape.size() - 2];

  switch (initializer.kind_case()) {
    case v1::Initializer::KIND_NOT_SET:
    case v1::Initializer::kZeros:
      return Constant(0);
    case v1::Initializer::kOnes:
      return Constant(1);
    case v1::Initializer::kConstant:
      return Constant(initializer.constant().value());
    case v1::Initializer::kRandomUniform: {
      const auto& range = initializer.random_uniform();
      return MakeFill(v1::Fill::UNIFORM, (range.minval() + range.maxval()) / 2,
                      (range.maxval() - range.minval()) / 2);
    }
    case v1::Initializer::kRandomNormal:
      return MakeFill(v1::Fill::NORMAL, initializer.random_normal().mean(),
                      initializer.random_normal().stddev());
    case v1::Initializer::kTruncatedNormal:
      return MakeFill(v1::Fill::TRUNCATED_NORMAL, initializer.truncated_normal().mean(),
                      initializer.truncated_normal().stddev());
    case v1::Initializer::kOrthogonal:
      return MakeFill(v1::Fill::ORTHOGONAL, 0, initializer.orthogonal().gain());
    case v1::Initializer::kIdentity:
      return MakeFill(v1::Fill::IDENTITY, 0, initializer.identity().gain());
    case v1::Initializer::kVarianceScaling: {
      const auto& scaling = initializer.variance_scaling();
      const double variance =
          scaling.scale() / (scaling.mode() == "fan_in"    ? fan_in
                             : scaling.mode() == "fan_out" ? fan_out
                                                           : (fan_in + fan_out) / 2);
      if (scaling.distribution() == "uniform") return UniformWithVariance(variance);
      if (scaling.distribution() == "truncated_normal") return NormalWithVariance(variance);
      return MakeFill(v1::Fill::NORMAL, 0, std::sqrt(variance));
    }
    case v1::Initializer::kGlorotUniform:
      return UniformWithVariance(2 / (fan_in + fan_out));
    case v1::Initializer::kGlorotNormal:
      return NormalWithVariance(2 / (fan_in + fan_out));
    case v1::Initializer::kHeUniform:
      return UniformWithVariance(2 / fan_in);
    case v1::Initializer::kHeNormal:
      return NormalWithVariance(2 / fan_in);
    case v1::Initializer::kLecunUniform:
      return UniformWithVariance(1 / fan_in);
    case v1::Initializer::kLecunNormal:
      return NormalWithVariance(1 / fan_in);
  }
  return Constant(0);
}

}  // namespace gradmesh
