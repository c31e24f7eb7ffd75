#include "worker/data/media/image.h"

#include <libexif/exif-data.h>

#include <algorithm>
#include <array>
#include <memory>

#include "common/base/status.h"
#include "common/job/media_files.h"
#include "worker/data/media/image_codecs.h"

namespace gradmesh::data {
namespace {

absl::StatusOr<StoredImage> DecodeAsStored(std::string_view file, int64_t max_pixels) {
  const std::optional<MediaFormat> format = MediaFormatOf(file);
  const std::string_view name = format ? format->name : "";
  if (name == "JPEG") return DecodeJpeg(file, max_pixels);
  if (name == "PNG") return DecodePng(file, max_pixels);
  if (name == "WebP") return DecodeWebp(file, max_pixels);
  if (format) return BadInput("this is ", name, ", but an image must be JPEG, PNG or WebP");
  return BadInput(file.empty() ? "the file is empty" : "this is no JPEG, PNG or WebP file");
}

// Returns EXIF's orientation, from 1 for upright to 8. Broken EXIF data counts as none.
int OrientationIn(std::string exif) {
  if (exif.empty()) return 1;
  if (!exif.starts_with("Exif")) exif.insert(0, "Exif\0\0", 6);
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(exif_data_new(), exif_data_unref);
  if (data == nullptr) return 1;
  exif_data_unset_option(data.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
  exif_data_load_data(data.get(), reinterpret_cast<const uint8_t*>(exif.data()), exif.size());
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->data == nullptr || entry->size < 2) return 1;
  const ExifByteOrder order = exif_data_get_byte_order(data.get());
  const bool is_long = entry->format == EXIF_FORMAT_LONG && entry->size >= 4;
  const int64_t value =
      is_long ? exif_get_long(entry->data, order) : exif_get_short(entry->data, order);
  return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
}

Image Upright(Image stored, int orientation) {
  if (orientation == 1) return stored;
  const bool transposes = orientation >= 5;
  const bool from_bottom = std::ranges::count(std::array{3, 4, 6, 7}, orientation) > 0;
  const bool from_right = std::ranges::count(std::array{2, 3, 7, 8}, orientation) > 0;
  Image upright(transposes ? stored.width : stored.height,
                transposes ? stored.height : stored.width, stored.channels);
  for (int64_t y = 0; y < stored.height; ++y) {
    const int64_t row = from_bottom ? stored.height - 1 - y : y;
    for (int64_t x = 0; x < stored.width; ++x) {
      std::copy_n(stored.At(row, from_right ? stored.width - 1 - x : x), stored.channels,
                  transposes ? upright.At(x, y) : upright.At(y, x));
    }
  }
  return upright;
}

// Removes the alpha channel, and the colours too if the options ask for grey.
void ReduceChannels(const v1::ImageSpec& options, Image& image) {
  const int64_t channels = options.color() == "gray" ? 1 : 3;
  if (image.channels == channels) return;
  const bool is_white = options.background() == "white";
  const bool blends = image.channels == 4 && (is_white || options.background() == "black");
  for (int64_t i = 0; i < image.height * image.width; ++i) {
    const uint8_t* const pixel = &image.pixels[i * image.channels];
    std::array<uint8_t, 3> rgb = {pixel[0], pixel[1], pixel[2]};
    for (int c = 0; blends && c < 3; ++c) {
      rgb[c] = (rgb[c] * pixel[3] + (is_white ? 255 : 0) * (255 - pixel[3]) + 127) / 255;
    }
    if (channels == 1) rgb[0] = Luma(rgb.data());
    std::copy_n(rgb.begin(), channels, &image.pixels[i * channels]);
  }
  image.channels = channels;
  image.pixels.resize(image.height * image.width * channels);
}

}  // namespace

absl::StatusOr<Image> DecodeImage(std::string_view file, const v1::ImageSpec& options) {
  GM_ASSIGN_OR_RETURN(
      StoredImage stored,
      DecodeAsStored(file, options.has_max_pixels() ? options.max_pixels() : kDefaultMaxPixels));
  ReduceChannels(options, stored.image);
  return Upright(std::move(stored.image), OrientationIn(std::move(stored.exif)));
}

}  // namespace gradmesh::data
