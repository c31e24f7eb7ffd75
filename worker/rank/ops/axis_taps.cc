#include "worker/rank/ops/axis_taps.h"

#include <algorithm>
#include <cmath>

#include "ATen/ops/tensor.h"

namespace gradmesh::rank {
namespace {

// Evaluates Keys's cubic convolution kernel with a = -0.75, for a distance of at most 2.
double CubicWeight(double distance) {
  constexpr double kA = -0.75;
  return distance <= 1 ? (distance - 1) * ((kA + 2) * distance * distance - distance - 1)
                       : kA * (distance - 1) * (distance - 2) * (distance - 2);
}

template <typename Real>
double SourcePosition(AxisTaps::Sizes sizes, bool align_corners, std::optional<double> scale,
                      int64_t output) {
  const auto real = [](auto number) { return static_cast<Real>(number); };
  if (align_corners) {
    return real(sizes.input - 1) / real(std::max<int64_t>(1, sizes.output - 1)) * real(output);
  }
  const Real step =
      scale.value_or(0) > 0 ? real(1 / *scale) : real(sizes.input) / real(sizes.output);
  return std::fma(step, real(output) + real(0.5), real(-0.5));
}

}  // namespace

AxisTaps AxisTaps::AdaptiveMean(Sizes sizes) {
  AxisTaps taps(sizes);
  for (int64_t output = 0; output < sizes.output; ++output) {
    const int64_t begin = output * sizes.input / sizes.output;
    const int64_t end = ((output + 1) * sizes.input + sizes.output - 1) / sizes.output;
    for (int64_t input = begin; input < end; ++input) taps.Add(output, input, 1.0 / (end - begin));
  }
  return taps;
}

AxisTaps AxisTaps::Pooling(Sizes sizes, Window window, Divisor divisor) {
  AxisTaps taps(sizes);
  for (int64_t output = 0; output < sizes.output; ++output) {
    const int64_t padded_begin = output * window.stride - window.padding;
    const int64_t padded_end = std::min(padded_begin + window.size, sizes.input + window.padding);
    const int64_t begin = std::max<int64_t>(padded_begin, 0);
    const int64_t end = std::min(padded_end, sizes.input);
    const int64_t cells = divisor == Divisor::kOne         ? 1
                          : divisor == Divisor::kRealCells ? end - begin
                                                           : padded_end - padded_begin;
    for (int64_t input = begin; input < end; ++input) taps.Add(output, input, 1.0 / cells);
  }
  return taps;
}

AxisTaps AxisTaps::Reflection(Sizes sizes, int64_t before) {
  AxisTaps taps(sizes);
  const int64_t last = sizes.input - 1;
  for (int64_t output = 0; output < sizes.output; ++output) {
    taps.Add(output, last - std::abs(last - std::abs(output - before)), 1);
  }
  return taps;
}

AxisTaps AxisTaps::Replication(Sizes sizes, int64_t before) {
  AxisTaps taps(sizes);
  for (int64_t output = 0; output < sizes.output; ++output) taps.Add(output, output - before, 1);
  return taps;
}

AxisTaps AxisTaps::Interpolation(Sizes sizes, Filter filter, bool align_corners,
                                 std::optional<double> scale, at::ScalarType type) {
  AxisTaps taps(sizes);
  const int64_t radius = filter == Filter::kCubic ? 2 : 1;
  const auto position_of = type == at::kDouble ? SourcePosition<double> : SourcePosition<float>;
  for (int64_t output = 0; output < sizes.output; ++output) {
    const double position = position_of(sizes, align_corners, scale, output);
    const auto below = static_cast<int64_t>(std::floor(position));
    for (int64_t input = below + 1 - radius; input <= below + radius; ++input) {
      const double distance = std::abs(position - static_cast<double>(input));
      taps.Add(output, input, filter == Filter::kCubic ? CubicWeight(distance) : 1 - distance);
    }
  }
  return taps;
}

// A position beyond either end stands for that end.
void AxisTaps::Add(int64_t output, int64_t input, double weight) {
  outputs_.push_back(output);
  inputs_.push_back(std::clamp<int64_t>(input, 0, sizes_.input - 1));
  weights_.push_back(weight);
}

at::Tensor AxisTaps::Transposed(const Device& device, const at::Tensor& gradient,
                                int64_t dimension) const {
  // With the axis first, each tap moves one contiguous row.
  const at::Tensor moved = gradient.movedim(dimension, 0);
  const at::Tensor rows = moved.flatten(1);
  const at::Tensor outputs = device.Upload(outputs_);
  const at::Tensor inputs = device.Upload(inputs_);
  const at::Tensor weights =
      device.Upload(at::tensor(weights_, at::kDouble).to(gradient.scalar_type()).unsqueeze(1));
  at::Tensor sums = rows.new_zeros({sizes_.input, rows.size(1)});
  // The taps go in groups, so that no temporary is larger than the operator's own tensors.
  const int64_t group = std::max(sizes_.input, sizes_.output);
  for (int64_t first = 0; first < std::ssize(weights_); first += group) {
    const auto part = [&](const at::Tensor& all) { return all.slice(0, first, first + group); };
    sums.index_add_(0, part(inputs), rows.index_select(0, part(outputs)).mul_(part(weights)));
  }
  return sums.unflatten(1, moved.sizes().slice(1)).movedim(0, dimension);
}

}  // namespace gradmesh::rank
