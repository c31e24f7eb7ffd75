#include "common/job/limits.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/base/text.h"

namespace gradmesh {
namespace {

constexpr int64_t kLargestJob = 1'000'000;
constexpr int kDeepestJob = 32;
constexpr int kMostLayers = 2'000;
constexpr int kMostLabels = 32;
constexpr size_t kLongestText = 255;

int DepthOf(const google::protobuf::Message& message) {
  const google::protobuf::Reflection& access = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  access.ListFields(message, &fields);
  int below = 0;
  for (const auto* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) below = std::max(below, DepthOf(access.GetMessage(message, field)));
    for (int i = 0; field->is_repeated() && i < access.FieldSize(message, field); ++i) {
      below = std::max(below, DepthOf(access.GetRepeatedMessage(message, field, i)));
    }
  }
  return 1 + below;
}

absl::Status AtMost(std::string_view field, int64_t found, int64_t limit, std::string_view noun) {
  if (found <= limit) return absl::OkStatus();
  return BadField(field, field.empty() ? "the job" : "it", " has ", Counted(found, noun),
                  ", and the limit is ", FormatCount(limit));
}

}  // namespace

absl::Status CheckLimits(const v1::JobSpec& spec) {
  GM_RETURN_IF_ERROR(AtMost("", spec.ByteSizeLong(), kLargestJob, "byte"));
  GM_RETURN_IF_ERROR(AtMost("", DepthOf(spec), kDeepestJob, "nested level"));
  GM_RETURN_IF_ERROR(AtMost("model.layers", spec.model().layers_size(), kMostLayers, "layer"));
  GM_RETURN_IF_ERROR(AtMost("labels", spec.labels_size(), kMostLabels, "label"));
  for (const auto& [key, value] : spec.labels()) {
    if (key.empty() || key.find('=') != std::string::npos || key.size() > kLongestText ||
        value.size() > kLongestText) {
      return BadField("labels", "found ", Quoted(key),
                      ", but a label needs a name with no \"=\", and ",
                      "that and its value have at most ", kLongestText, " bytes each");
    }
  }
  return absl::OkStatus();
}

}  // namespace gradmesh
