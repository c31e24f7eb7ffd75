#include "worker/data/media/resize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <vector>

namespace gradmesh::data {
namespace {

// Weights are fixed-point numbers with this many bits after the point.
constexpr int kWeightBits = 22;
constexpr int32_t kUnitWeight = 1 << kWeightBits;

struct Filter {
  // The weight is 0 at a greater distance than this.
  double support;
  double (*weight)(double distance);
};

double Sinc(double x) {
  return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi);
}

double HammingWeight(double x) {
  return std::abs(x) < 1 ? Sinc(x) * (0.54 + 0.46 * std::cos(x * std::numbers::pi)) : 0;
}

// This is Keys's cubic kernel, with a = -0.5.
double CubicWeight(double x) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

Filter FilterNamed(std::string_view name) {
  if (name == "box") return {0.5, [](double x) { return x > -0.5 && x <= 0.5 ? 1.0 : 0.0; }};
  if (name == "hamming") return {1, HammingWeight};
  if (name == "bicubic") return {2, CubicWeight};
  if (name == "lanczos") {
    return {3, [](double x) { return std::abs(x) < 3 ? Sinc(x) * Sinc(x / 3) : 0; }};
  }
  return {1, [](double x) { return std::max(0.0, 1 - std::abs(x)); }};
}

// The weights of the consecutive source pixels, from `first` on, that make one resized pixel.
struct Taps {
  int64_t first = 0;
  std::vector<int32_t> weights;
};

// When an image shrinks, the filter is widened by the same factor, which is the antialiasing.
Taps FilterTaps(const Filter& filter, Range source, double scale, int64_t position) {
  const double stretch = std::max(scale, 1.0);
  const double centre = (static_cast<double>(position) + 0.5) * scale;
  const auto rounded = [&](double x) {
    return std::clamp<int64_t>(static_cast<int64_t>(std::floor(x + 0.5)), 0, source.size());
  };
  const int64_t first = rounded(centre - filter.support * stretch);
  std::vector<double> weights(rounded(centre + filter.support * stretch) - first);
  double sum = 0;
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    weights[i] = filter.weight((static_cast<double>(first + i) - centre + 0.5) * (1 / stretch));
    sum += weights[i];
  }
  Taps taps = {source.begin + first};
  for (const double weight : weights) {
    taps.weights.push_back(sum == 0 ? 0 : std::lround(weight / sum * kUnitWeight));
  }
  return taps;
}

std::vector<Taps> TapsOf(const AxisMapping& axis, std::string_view interpolation) {
  const Filter filter = FilterNamed(interpolation);
  const bool copies = interpolation == "nearest" || axis.source.size() == axis.resized;
  const double scale = static_cast<double>(axis.source.size()) / static_cast<double>(axis.resized);
  std::vector<Taps> all(axis.kept.size(), Taps{axis.source.begin});
  // Pillow finds the nearest pixel by a running sum, whose rounding decides the ties.
  double nearest = scale / 2;
  for (int64_t at = copies ? 0 : std::max<int64_t>(0, axis.kept.begin);
       at < std::min(axis.kept.end, axis.resized); ++at, nearest += scale) {
    if (at < axis.kept.begin) continue;
    const int64_t pixel = std::min(static_cast<int64_t>(nearest), axis.source.size() - 1);
    all[at - axis.kept.begin] = copies ? Taps{axis.source.begin + pixel, {kUnitWeight}}
                                       : FilterTaps(filter, axis.source, scale, at);
  }
  return all;
}

uint8_t ByteOfSum(int32_t sum) {
  return std::clamp((sum + kUnitWeight / 2) >> kWeightBits, 0, 255);
}

template <int kChannels>
void ResizeRow(const uint8_t* in, const std::vector<Taps>& columns, uint8_t* out) {
  for (const Taps& taps : columns) {
    std::array<int32_t, kChannels> sums = {};
    const uint8_t* pixel = in + taps.first * kChannels;
    for (const int32_t weight : taps.weights) {
      for (int32_t& sum : sums) sum += *pixel++ * weight;
    }
    out = std::ranges::transform(sums, out, ByteOfSum).out;
  }
}

}  // namespace

Image Resize(const Image& image, const AxisMapping& rows, const AxisMapping& columns,
             std::string_view interpolation) {
  const std::vector<Taps> across = TapsOf(columns, interpolation);
  const std::vector<Taps> down = TapsOf(rows, interpolation);
  Image result(rows.kept.size(), columns.kept.size(), image.channels);
  Range needed = {image.height, 0};
  for (const Taps& taps : down) {
    if (taps.weights.empty()) continue;
    needed = {std::min(needed.begin, taps.first),
              std::max(needed.end, taps.first + std::ssize(taps.weights))};
  }
  if (needed.size() <= 0) return result;

  Image narrowed(needed.size(), result.width, image.channels);
  const auto resize_row = image.channels == 1 ? ResizeRow<1> : ResizeRow<3>;
  for (int64_t y = 0; y < narrowed.height; ++y) {
    resize_row(image.At(needed.begin + y, 0), across, narrowed.At(y, 0));
  }
  std::vector<int32_t> sums;
  for (int64_t y = 0; y < result.height; ++y) {
    sums.assign(result.width * result.channels, 0);
    int64_t source = down[y].first - needed.begin;
    for (const int32_t weight : down[y].weights) {
      const uint8_t* const row = narrowed.At(source++, 0);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += row[i] * weight;
    }
    std::ranges::transform(sums, result.At(y, 0), ByteOfSum);
  }
  return result;
}

}  // namespace gradmesh::data
