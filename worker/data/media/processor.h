// Translates the file of a Hugging Face image processor or feature extractor, or timm's data
// config, into the options of a feature.

#ifndef GRADMESH_WORKER_DATA_MEDIA_PROCESSOR_H_
#define GRADMESH_WORKER_DATA_MEDIA_PROCESSOR_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "gradmesh/v1/media.pb.h"

namespace gradmesh::data {

// A step that the options cannot express gives INVALID_ARGUMENT, which names the key that asks for
// it. So does any unknown key, unless it is null or false.
absl::StatusOr<v1::ImageSpec> ParseImageProcessor(std::string_view text);
absl::StatusOr<v1::AudioSpec> ParseAudioProcessor(std::string_view text);

}  // namespace gradmesh::data

#endif  // GRADMESH_WORKER_DATA_MEDIA_PROCESSOR_H_
