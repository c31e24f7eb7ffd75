// Validates the options of `image` and `audio` features, as far as that needs no file.

#ifndef GRADMESH_COMMON_JOB_MEDIA_H_
#define GRADMESH_COMMON_JOB_MEDIA_H_

#include <string>

#include "absl/status/status.h"
#include "gradmesh/v1/job.pb.h"

namespace gradmesh {

// These take a Feature or a FeatureSummary, and a DataSpec or a DataSummary.
template <typename Feature>
bool IsMedia(const Feature& feature) {
  return feature.has_image() || feature.has_audio();
}
template <typename Data>
bool HasMedia(const Data& data) {
  for (const auto& [name, feature] : data.features()) {
    if (IsMedia(feature)) return true;
  }
  return false;
}

// Checks the options of an image or audio feature. A processor's folder is replaced by its file.
absl::Status ResolveMedia(v1::Feature& feature);

// Returns the path of the feature's processor, or an empty string.
std::string ProcessorOf(const v1::Feature& feature);
void ClearProcessor(v1::Feature& feature);

// Adds the features' processors to `model.attachments`, so that they are saved with the model. An
// attachment that has the same name is kept instead.
void AttachProcessors(v1::JobSpec& spec);

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_MEDIA_H_
