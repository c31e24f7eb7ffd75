// Resizes images as Pillow does, bit for bit. Pretrained models have seen its antialiasing and its
// rounding, which no C library reproduces.

#ifndef GRADMESH_WORKER_DATA_MEDIA_RESIZE_H_
#define GRADMESH_WORKER_DATA_MEDIA_RESIZE_H_

#include <cstdint>
#include <string_view>

#include "common/base/box.h"
#include "worker/data/media/image.h"

namespace gradmesh::data {

// Along one axis, the pixels `source` are resized to the length `resized`, of which the pixels
// `kept` are the result. `kept` may reach beyond both ends, where the result is black.
struct AxisMapping {
  Range source;
  int64_t resized;
  Range kept;
};

// `interpolation` is a value of ImageSpec.interpolation. Only the kept pixels are computed.
Image Resize(const Image& image, const AxisMapping& rows, const AxisMapping& columns,
             std::string_view interpolation);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_MEDIA_RESIZE_H_
