#include "common/job/media.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/job/features.h"
#include "common/storage/paths.h"

namespace gradmesh {
namespace {

template <typename Options>
void NameProcessorFile(Options& options) {
  if (!options.has_processor() || options.processor().ends_with(".json")) return;
  options.set_processor(JoinPath(options.processor(), "preprocessor_config.json"));
}

absl::Status CheckImageOptions(const v1::ImageSpec& image) {
  if (image.size_size() > 2) {
    return BadInput("\"size\" is a height and a width, or one number for both");
  }
  if (image.resize_size() > 2 ||
      (image.resize_size() == 2 && std::ranges::min(image.resize()) == 0)) {
    return BadInput("\"resize\" is a height and a width, or the length of the shorter side");
  }
  const v1::ImageSpec::Augment& augment = image.augment();
  if (augment.crop_size() > 2 || !std::ranges::is_sorted(augment.crop())) {
    return BadInput("\"augment.crop\" is the least and then the greatest share of the area");
  }
  if (augment.ratio().empty()) return absl::OkStatus();
  if (augment.ratio_size() != 2 || !std::ranges::is_sorted(augment.ratio())) {
    return BadInput("\"augment.ratio\" is the least and then the greatest ratio of the sides");
  }
  return augment.crop().empty() ? BadInput(R"("augment.ratio" needs "augment.crop")")
                                : absl::OkStatus();
}

}  // namespace

absl::Status ResolveMedia(v1::Feature& feature) {
  if (feature.has_image()) {
    NameProcessorFile(*feature.mutable_image());
    return CheckImageOptions(feature.image());
  }
  NameProcessorFile(*feature.mutable_audio());
  if (feature.audio().has_length() && feature.audio().has_max_length()) {
    return BadInput("found both \"length\" and \"max_length\"; keep one");
  }
  return absl::OkStatus();
}

std::string ProcessorOf(const v1::Feature& feature) {
  return feature.has_image() ? feature.image().processor() : feature.audio().processor();
}

void ClearProcessor(v1::Feature& feature) {
  if (feature.has_image()) feature.mutable_image()->clear_processor();
  if (feature.has_audio()) feature.mutable_audio()->clear_processor();
}

void AttachProcessors(v1::JobSpec& spec) {
  for (const std::string& name : FeatureNames(spec.data())) {
    const std::string path = ProcessorOf(spec.data().features().at(name));
    const auto has_its_name = [&](const std::string& other) {
      return FileName(other) == FileName(path);
    };
    if (!path.empty() && std::ranges::none_of(spec.model().attachments(), has_its_name)) {
      spec.mutable_model()->add_attachments(path);
    }
  }
}

}  // namespace gradmesh
