#include "worker/data/media/options.h"

#include <algorithm>
#include <cmath>

#include "common/base/status.h"
#include "common/base/text.h"
#include "worker/data/media/image.h"
#include "worker/data/media/sound.h"

namespace gradmesh::data {
namespace {

// Moves `base` to another size, at which its crop keeps the same share of the image.
void ChangeSize(int64_t height, int64_t width, v1::ImageSpec& base) {
  if (base.size_size() == 2) {
    const std::array factors = {static_cast<double>(height) / static_cast<double>(base.size(0)),
                                static_cast<double>(width) / static_cast<double>(base.size(1))};
    for (int i = 0; i < base.resize_size() && base.resize(0) > 0; ++i) {
      const double factor = base.resize_size() == 2 ? factors[i] : std::ranges::max(factors);
      base.set_resize(i, std::max<int64_t>(1, std::lround(base.resize(i) * factor)));
    }
  }
  base.clear_size();
  base.add_size(height);
  base.add_size(width);
}

absl::Status MergeSizes(const v1::ImageSpec& stated, v1::ImageSpec& image) {
  // An earlier model with no `resize` took its size from its data, and so does this job.
  if (image.resize().empty() || image.size_size() != 2) image.clear_size();
  if (!stated.size().empty()) ChangeSize(stated.size(0), *stated.size().rbegin(), image);
  if (!stated.resize().empty()) {
    *image.mutable_resize() = stated.resize();
    if (image.size().empty() && stated.resize(0) > 0) {
      ChangeSize(stated.resize(0), *stated.resize().rbegin(), image);
    }
  }
  if (!image.size().empty() || image.resize().empty()) return absl::OkStatus();
  return BadInput(stated.resize().empty() ? "its processor" : "\"resize\"",
                  " gives images of many sizes, but a batch needs one; set \"size\" to crop them");
}

void FitToInput(std::span<const int64_t> input_shape, v1::ImageSpec& image) {
  const auto counts_channels = [](int64_t size) { return size == 1 || size == 3; };
  const bool is_known = input_shape.size() == 3;
  if (!image.has_channels()) {
    const bool looks_last =
        is_known && !counts_channels(input_shape[0]) && counts_channels(input_shape[2]);
    image.set_channels(input_shape.empty() || looks_last ? "last" : "first");
  }
  if (!is_known) return;
  const bool is_first = image.channels() == "first";
  if (!image.has_color() && input_shape[is_first ? 0 : 2] == 1) image.set_color("gray");
  const std::span<const int64_t> size = input_shape.subspan(is_first ? 1 : 0, 2);
  if (image.size().empty() && size[0] > 0 && size[1] > 0) ChangeSize(size[0], size[1], image);
}

absl::Status CheckChannelValues(const v1::ImageSpec& image) {
  const int channels = image.color() == "gray" ? 1 : 3;
  for (const auto& [name, count] :
       {std::pair{"mean", image.mean_size()}, std::pair{"std", image.std_size()}}) {
    if (count == 1 || count == channels) continue;
    return BadInput(Quoted(name), " has ", Counted(count, "value"), ", but the image has ",
                    Counted(channels, "channel"));
  }
  return absl::OkStatus();
}

absl::Status CompleteLogMel(std::span<const int64_t> input_shape, v1::AudioSpec& audio) {
  v1::AudioSpec::LogMel& frames = *audio.mutable_log_mel();
  if (!frames.has_bins()) frames.set_bins(80);
  if (!frames.has_window()) frames.set_window(400);
  if (!frames.has_hop()) frames.set_hop(160);
  if (audio.has_max_length()) {
    return BadInput(R"(log-mel frames have one length; give "length" instead of "max_length")");
  }
  if (!audio.has_length()) audio.set_length(std::min(30 * audio.rate(), kMostSamplesInRow));
  if (audio.length() < std::max(frames.window(), frames.hop())) {
    return BadInput("\"length\" must be at least the window and the hop of the log-mel frames");
  }
  if (audio.length() / frames.hop() * std::max(frames.window(), frames.bins()) >
      16 * kMostSamplesInRow) {
    return BadInput("its log-mel frames overlap too much for this length; raise \"hop\"");
  }
  if (!audio.has_channels()) {
    const bool looks_last = input_shape.size() == 2 && input_shape[0] != frames.bins() &&
                            input_shape[1] == frames.bins();
    audio.set_channels(input_shape.empty() || looks_last ? "last" : "first");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::ImageSpec> CompleteOptions(const v1::ImageSpec& stated, v1::ImageSpec base,
                                              std::span<const int64_t> input_shape) {
  v1::ImageSpec image = std::move(base);
  GM_RETURN_IF_ERROR(MergeSizes(stated, image));
  image.clear_augment();
  if (!stated.mean().empty()) image.clear_mean();
  if (!stated.std().empty()) image.clear_std();
  v1::ImageSpec others = stated;
  others.clear_processor();
  others.clear_size();
  others.clear_resize();
  image.MergeFrom(others);
  FitToInput(input_shape, image);
  if (image.resize().empty()) *image.mutable_resize() = image.size();
  if (!image.has_interpolation()) image.set_interpolation("bilinear");
  if (!image.has_color()) image.set_color("rgb");
  if (!image.has_rescale()) image.set_rescale(1.0 / 255);
  if (image.mean().empty()) image.add_mean(0);
  if (image.std().empty()) image.add_std(1);
  if (!image.has_max_pixels()) image.set_max_pixels(kDefaultMaxPixels);
  if (!image.has_background()) image.set_background("none");
  if (!image.has_crop_rounding()) image.set_crop_rounding("even");
  GM_RETURN_IF_ERROR(CheckChannelValues(image));
  return image;
}

absl::StatusOr<v1::AudioSpec> CompleteOptions(const v1::AudioSpec& stated, v1::AudioSpec base,
                                              std::span<const int64_t> input_shape) {
  v1::AudioSpec audio = std::move(base);
  if (stated.has_length()) audio.clear_max_length();
  if (stated.has_max_length()) audio.clear_length();
  audio.MergeFrom(stated);
  audio.clear_processor();
  if (!audio.has_rate()) {
    return BadInput(R"(an audio feature needs a "rate", such as 16000, or a "processor")");
  }
  if (!audio.has_normalize()) audio.set_normalize(false);
  if (!audio.has_max_samples()) audio.set_max_samples(kDefaultMaxSamples);
  if (audio.has_log_mel()) GM_RETURN_IF_ERROR(CompleteLogMel(input_shape, audio));
  return audio;
}

}  // namespace gradmesh::data
