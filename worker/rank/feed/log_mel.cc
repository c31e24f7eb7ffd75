#include "worker/rank/feed/log_mel.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <numbers>

#include "ATen/ops/fft_rfft.h"
#include "ATen/ops/from_blob.h"

namespace gradmesh::rank {
namespace {

// Whisper's filters end at this frequency, whatever the rate.
constexpr double kHighestHertz = 8000;
// Powers are limited to this floor, and to so many powers of ten below the row's greatest.
constexpr double kLeastPower = 1e-10;
constexpr float kPowerRange = 8;

// Slaney's mel scale is linear up to 1000 Hz, which is 15 mel. Above that, each 27 mel multiply the
// frequency by 6.4.
double MelOf(double hertz) {
  return hertz < 1000 ? hertz * 15 / 1000 : 15 + 27 * std::log(hertz / 1000) / std::log(6.4);
}
double HertzOf(double mel) {
  return mel < 15 ? mel * 1000 / 15 : 1000 * std::pow(6.4, (mel - 15) / 27);
}

}  // namespace

LogMel::LogMel(const v1::AudioSpec& options)
    : hop_(options.log_mel().hop()),
      has_bins_first_(options.channels() == "first"),
      window_(options.log_mel().window()),
      filters_(options.log_mel().bins()) {
  const int64_t size = std::ssize(window_);
  for (int64_t i = 0; i < size; ++i) {
    window_[i] = 0.5 - 0.5 * std::cos(2 * std::numbers::pi * i / size);
  }
  const int64_t nyquist = options.rate() / 2;
  const int64_t last = size / 2;
  const double mel_step = MelOf(kHighestHertz) / (std::ssize(filters_) + 1);
  for (int64_t bin = 0; bin < std::ssize(filters_); ++bin) {
    const double low = HertzOf(bin * mel_step);
    const double peak = HertzOf((bin + 1) * mel_step);
    const double high = HertzOf((bin + 2) * mel_step);
    for (int64_t i = 0; i <= last; ++i) {
      const double hertz = static_cast<double>(i * nyquist) / last;
      if (hertz <= low || hertz >= high) continue;
      if (filters_[bin].weights.empty()) filters_[bin].first = i;
      const double height = std::min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
      filters_[bin].weights.push_back(height * 2 / (high - low));
    }
  }
}

// Each frame is centred on its sample, and the sound is mirrored at both ends.
std::vector<double> LogMel::WindowedFrames(std::span<const float> samples, int64_t frames) const {
  const int64_t size = std::ssize(window_);
  const int64_t last = std::ssize(samples) - 1;
  std::vector<double> windowed(frames * size);
  for (int64_t frame = 0; frame < frames; ++frame) {
    for (int64_t i = 0; i < size; ++i) {
      const int64_t at = std::abs(frame * hop_ + i - size / 2);
      windowed[frame * size + i] = window_[i] * samples[last - std::abs(last - at)];
    }
  }
  return windowed;
}

void LogMel::Compute(std::span<const float> samples, std::span<float> out) const {
  const int64_t size = std::ssize(window_);
  const int64_t bins = std::ssize(filters_);
  const int64_t frames = std::ssize(samples) / hop_;
  // Most of a row is usually padding, whose frames need no transform.
  int64_t audible = std::ssize(samples);
  while (audible > 0 && samples[audible - 1] == 0) --audible;
  const int64_t computed = std::min(frames, (audible + size / 2) / hop_ + 1);
  std::vector<double> windowed = WindowedFrames(samples, computed);
  const at::Tensor spectra =
      at::fft_rfft(at::from_blob(windowed.data(), {computed, size}, at::kDouble)).contiguous();
  const auto* spectrum = static_cast<const std::complex<double>*>(spectra.const_data_ptr());

  std::ranges::fill(out, static_cast<float>(std::log10(kLeastPower)));
  for (int64_t frame = 0; frame < computed; ++frame, spectrum += size / 2 + 1) {
    for (int64_t bin = 0; bin < bins; ++bin) {
      const std::complex<double>* amplitude = spectrum + filters_[bin].first;
      double power = 0;
      for (const double weight : filters_[bin].weights) power += weight * std::norm(*amplitude++);
      out[has_bins_first_ ? bin * frames + frame : frame * bins + bin] =
          static_cast<float>(std::log10(std::max(power, kLeastPower)));
    }
  }
  const float least = std::ranges::max(out) - kPowerRange;
  for (float& value : out) value = (std::max(value, least) + 4) / 4;
}

}  // namespace gradmesh::rank
