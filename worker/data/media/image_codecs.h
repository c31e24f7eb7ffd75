// The calls into libjpeg-turbo, libpng and libwebp. Callers use DecodeImage in image.h.

#ifndef GRADMESH_WORKER_DATA_MEDIA_IMAGE_CODECS_H_
#define GRADMESH_WORKER_DATA_MEDIA_IMAGE_CODECS_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "worker/data/media/image.h"

namespace gradmesh::data {

// An image as its file has it, in RGB or RGBA.
struct StoredImage {
  Image image;
  // The EXIF data is empty if the file has none.
  std::string exif;
};

absl::StatusOr<StoredImage> DecodeJpeg(std::string_view file, int64_t max_pixels);
absl::StatusOr<StoredImage> DecodePng(std::string_view file, int64_t max_pixels);
// An animation gives its first frame.
absl::StatusOr<StoredImage> DecodeWebp(std::string_view file, int64_t max_pixels);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_MEDIA_IMAGE_CODECS_H_
