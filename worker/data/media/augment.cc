#include "worker/data/media/augment.h"

#include <algorithm>
#include <cmath>

#include "common/base/random.h"

namespace gradmesh::data {
namespace {

constexpr int kCropAttempts = 10;

enum ColorChange { kBrightness, kContrast, kSaturation, kHue };

uint8_t NearestByte(float value) {
  return static_cast<uint8_t>(std::clamp(value + 0.5f, 0.0f, 255.0f));
}

uint8_t GreyOf(const Image& image, int64_t pixel) {
  return image.channels == 1 ? image.pixels[pixel] : Luma(&image.pixels[3 * pixel]);
}

// Multiplies each value's distance from the grey level that `grey_at` gives for its pixel.
template <typename GreyAt>
void ScaleAround(Image& image, float factor, GreyAt grey_at) {
  for (int64_t pixel = 0; pixel < image.height * image.width; ++pixel) {
    const float grey = grey_at(pixel);
    for (uint8_t& value : std::span(&image.pixels[pixel * image.channels], image.channels)) {
      value = NearestByte(grey + factor * (value - grey));
    }
  }
}

float MeanGrey(const Image& image) {
  int64_t sum = 0;
  for (int64_t pixel = 0; pixel < image.height * image.width; ++pixel) sum += GreyOf(image, pixel);
  return static_cast<float>(sum) / static_cast<float>(image.height * image.width);
}

// Turns each pixel around the HSV colour circle, which keeps its least and its greatest channel.
void TurnHue(Image& image, float turns) {
  for (int64_t pixel = 0; image.channels == 3 && pixel < image.height * image.width; ++pixel) {
    const std::span<uint8_t> rgb(&image.pixels[3 * pixel], 3);
    const int64_t top = std::ranges::max_element(rgb) - rgb.begin();
    const float greatest = rgb[top];
    const float chroma = greatest - std::ranges::min(rgb);
    if (chroma == 0) continue;
    // Hues count sixths of the circle, on which red is 0, green is 2 and blue is 4.
    const float hue = 2.0f * top + (rgb[(top + 1) % 3] - rgb[(top + 2) % 3]) / chroma + 6 * turns;
    for (int c = 0; c < 3; ++c) {
      const float offset = hue - 2.0f * c;
      const float distance = std::abs(offset - 6 * std::floor(offset / 6 + 0.5f));
      rgb[c] = NearestByte(greatest - chroma * std::clamp(distance - 1, 0.0f, 1.0f));
    }
  }
}

}  // namespace

double Augmentation::Uniform(std::string_view purpose, uint64_t index, double low,
                             double high) const {
  return low + (high - low) * UnitFloat(RandomBits(DeriveKey(key_, purpose), index));
}

std::array<Range, 2> Augmentation::Crop(int64_t height, int64_t width) const {
  const double most_area = options_.crop_size() == 2 ? options_.crop(1) : 1;
  const double narrowest = options_.ratio().empty() ? 3.0 / 4 : options_.ratio(0);
  const double widest = options_.ratio().empty() ? 4.0 / 3 : options_.ratio(1);
  const auto place = [&](int axis, int64_t part, int64_t whole) {
    const auto begin = static_cast<int64_t>(Uniform("place", axis, 0, whole - part + 1.0));
    return Range{begin, begin + part};
  };
  for (int attempt = 0; attempt < kCropAttempts; ++attempt) {
    const double area = Uniform("area", attempt, options_.crop(0), most_area) * height * width;
    const double ratio = std::exp(Uniform("ratio", attempt, std::log(narrowest), std::log(widest)));
    const int64_t rows = std::lround(std::sqrt(area / ratio));
    const int64_t columns = std::lround(std::sqrt(area * ratio));
    if (rows > 0 && rows <= height && columns > 0 && columns <= width) {
      return {place(0, rows, height), place(1, columns, width)};
    }
  }
  // No draw has fitted, so this takes the largest crop at the centre that has an allowed ratio.
  const auto centred = [](double length, int64_t whole) {
    const int64_t part = std::clamp<int64_t>(std::lround(length), 1, whole);
    return Range{(whole - part) / 2, (whole - part) / 2 + part};
  };
  return {centred(width / narrowest, height), centred(height * widest, width)};
}

int64_t Augmentation::Shift(int axis, int64_t length) const {
  return std::lround(Uniform("shift", axis, -options_.shift(), options_.shift()) * length);
}

bool Augmentation::Flips(int axis) const {
  return (axis == 0 ? options_.flip_vertical() : options_.flip()) &&
         Uniform("flip", axis, 0, 1) < 0.5;
}

void Augmentation::ChangeColors(Image& image) const {
  const std::array limits = {options_.brightness(), options_.contrast(), options_.saturation(),
                             options_.hue()};
  std::array order = {kBrightness, kContrast, kSaturation, kHue};
  const uint64_t order_key = DeriveKey(key_, "order");
  std::ranges::sort(order, {}, [&](ColorChange change) { return RandomBits(order_key, change); });
  for (const ColorChange change : order) {
    const double limit = limits[change];
    if (limit == 0) continue;
    const auto amount = static_cast<float>(
        change == kHue ? Uniform("color", change, -limit, limit)
                       : Uniform("color", change, std::max(0.0, 1 - limit), 1 + limit));
    switch (change) {
      case kBrightness:
        ScaleAround(image, amount, [](int64_t) { return 0.0f; });
        break;
      case kContrast:
        ScaleAround(image, amount, [mean = MeanGrey(image)](int64_t) { return mean; });
        break;
      case kSaturation:
        ScaleAround(image, amount, [&](int64_t pixel) { return GreyOf(image, pixel); });
        break;
      case kHue:
        TurnHue(image, amount);
        break;
    }
  }
}

}  // namespace gradmesh::data
