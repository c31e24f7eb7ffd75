// Decodes JPEG, PNG and WebP files to the pixels that Pillow gives.

#ifndef GRADMESH_WORKER_DATA_MEDIA_IMAGE_H_
#define GRADMESH_WORKER_DATA_MEDIA_IMAGE_H_

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradmesh/v1/media.pb.h"

namespace gradmesh::data {

inline constexpr int64_t kDefaultMaxPixels = 64'000'000;

// The pixels are stored row after row, with a byte for each channel: grey, RGB or RGBA.
struct Image {
  Image() = default;
  Image(int64_t height, int64_t width, int64_t channels)
      : height(height), width(width), channels(channels), pixels(height * width * channels) {}

  uint8_t* At(int64_t y, int64_t x) { return pixels.data() + (y * width + x) * channels; }
  const uint8_t* At(int64_t y, int64_t x) const {
    return pixels.data() + (y * width + x) * channels;
  }

  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::vector<uint8_t> pixels;
};

// Returns the grey level of an RGB pixel, by ITU-R 601.
inline uint8_t Luma(const uint8_t* rgb) {
  return (rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 0x8000) >> 16;
}

// Returns the image, turned upright as its EXIF data says, in grey or RGB. Only `color`,
// `background` and `max_pixels` of the options are used. The limit is checked before any pixel is
// decoded. A file that is broken, cut short or of another format gives INVALID_ARGUMENT.
absl::StatusOr<Image> DecodeImage(std::string_view file, const v1::ImageSpec& options);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_MEDIA_IMAGE_H_
