#include "worker/data/media/image_tensor.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/base/status.h"
#include "worker/data/media/augment.h"
#include "worker/data/media/resize.h"

namespace gradmesh::data {
namespace {

// Returns the length to which an axis is resized before the crop at the centre.
int64_t ResizedLength(const v1::ImageSpec& options, const std::array<int64_t, 2>& lengths,
                      int axis) {
  if (options.resize().empty()) return options.size(axis);
  if (options.resize_size() == 2) return options.resize(axis);
  if (options.resize(0) == 0) return lengths[axis];
  return options.resize(0) * lengths[axis] / std::ranges::min(lengths);
}

// Returns where a crop at the centre starts, which is negative if the image must be padded.
int64_t CropStart(const v1::ImageSpec& options, int64_t spare) {
  if (spare < 0 || options.crop_rounding() == "down") return spare / 2;
  return std::llrint(static_cast<double>(spare) / 2);
}

std::array<AxisMapping, 2> MapAxes(const Image& image, const v1::ImageSpec& options,
                                   const Augmentation& augmentation) {
  const std::array lengths = {image.height, image.width};
  const bool crops = augmentation.crops();
  const std::array<Range, 2> source = crops
                                          ? augmentation.Crop(image.height, image.width)
                                          : std::array{Range{0, lengths[0]}, Range{0, lengths[1]}};
  std::array<AxisMapping, 2> axes;
  for (const int axis : {0, 1}) {
    const int64_t size = options.size(axis);
    const int64_t resized = crops ? size : ResizedLength(options, lengths, axis);
    const int64_t start = CropStart(options, resized - size) + augmentation.Shift(axis, size);
    axes[axis] = {source[axis], resized, {start, start + size}};
  }
  return axes;
}

// Returns the normalised value of each byte in one channel.
std::array<float, 256> NormalizedValues(const v1::ImageSpec& options, int channel) {
  const double mean = options.mean(channel % options.mean_size());
  const double deviation = options.std(channel % options.std_size());
  std::array<float, 256> values;
  for (int i = 0; i < 256; ++i) {
    values[i] = static_cast<float>((i * options.rescale() - mean) / deviation);
  }
  return values;
}

}  // namespace

std::vector<int64_t> ImageShape(const v1::ImageSpec& options) {
  const int64_t channels = options.color() == "gray" ? 1 : 3;
  if (options.channels() == "first") return {channels, options.size(0), options.size(1)};
  return {options.size(0), options.size(1), channels};
}

absl::Status ReadImageTensor(std::string_view file, const v1::ImageSpec& options,
                             std::optional<uint64_t> augment_key, std::span<float> out) {
  GM_ASSIGN_OR_RETURN(Image image, DecodeImage(file, options));
  const Augmentation augmentation(
      augment_key ? options.augment() : v1::ImageSpec::Augment::default_instance(),
      augment_key.value_or(0));
  const auto [rows, columns] = MapAxes(image, options, augmentation);
  image = Resize(image, rows, columns, options.interpolation());
  augmentation.ChangeColors(image);

  const bool flips_rows = augmentation.Flips(0);
  const bool flips_columns = augmentation.Flips(1);
  const bool is_planar = options.channels() == "first";
  const int64_t stride = is_planar ? 1 : image.channels;
  for (int channel = 0; channel < image.channels; ++channel) {
    const std::array<float, 256> values = NormalizedValues(options, channel);
    const int source = options.color() == "bgr" ? 2 - channel : channel;
    int64_t at = is_planar ? channel * image.height * image.width : channel;
    for (int64_t y = 0; y < image.height; ++y) {
      const uint8_t* const row = image.At(flips_rows ? image.height - 1 - y : y, 0) + source;
      for (int64_t x = 0; x < image.width; ++x, at += stride) {
        out[at] = values[row[(flips_columns ? image.width - 1 - x : x) * image.channels]];
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::data
