// Makes one row of an `image` feature from its file.

#ifndef GRADMESH_WORKER_DATA_MEDIA_IMAGE_TENSOR_H_
#define GRADMESH_WORKER_DATA_MEDIA_IMAGE_TENSOR_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "gradmesh/v1/media.pb.h"

namespace gradmesh::data {

// Both functions need complete options, as a FeatureSummary has them.
std::vector<int64_t> ImageShape(const v1::ImageSpec& options);

// Decodes, resizes, crops and normalises an image into `out`, which must have ImageShape's size.
// With a key, the image is augmented.
absl::Status ReadImageTensor(std::string_view file, const v1::ImageSpec& options,
                             std::optional<uint64_t> augment_key, std::span<float> out);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_MEDIA_IMAGE_TENSOR_H_
