// Fuzz targets for the decoders of images and sounds, and for the files of processors.

#include <cmath>

#include "absl/strings/escaping.h"
#include "tests/fuzz/checks.h"
#include "worker/data/media/image_tensor.h"
#include "worker/data/media/options.h"
#include "worker/data/media/processor.h"
#include "worker/data/media/sound.h"

namespace gradmesh::fuzz {
namespace {

Seeds FromBase64(Seeds seeds) {
  for (std::string& seed : seeds) ABSL_CHECK(absl::Base64Unescape(std::string(seed), &seed));
  return seeds;
}

Verdict CheckImage(std::string_view bytes) {
  v1::ImageSpec stated;
  stated.add_size(4);
  stated.add_resize(5);
  stated.set_max_pixels(100'000);
  stated.mutable_augment()->add_crop(0.1);
  stated.mutable_augment()->set_hue(0.5);
  GM_ASSIGN_OR_RETURN(const v1::ImageSpec options, data::CompleteOptions(stated, {}, {}));
  for (const std::optional<uint64_t> key : {std::optional<uint64_t>(), {bytes.size()}}) {
    std::vector<float> values(48, NAN);
    const absl::Status status = data::ReadImageTensor(bytes, options, key, values);
    if (!status.ok()) return Refused(status);
    for (const float value : values) GM_PROMISE(value >= 0 && value <= 1);
  }
  return true;
}

Verdict CheckSound(std::string_view bytes) {
  v1::AudioSpec options;
  options.set_rate(16'000);
  options.set_length(50);
  options.set_max_samples(100'000);
  std::vector<float> samples(options.length());
  const absl::Status status = data::ReadSamples(bytes, options, samples);
  return status.ok() ? true : Refused(status);
}

Verdict CheckProcessor(std::string_view bytes) {
  if (data::ParseAudioProcessor(bytes).ok()) return true;
  absl::StatusOr<v1::ImageSpec> options = data::ParseImageProcessor(bytes);
  if (options.ok()) options = data::CompleteOptions({}, *options, {});
  if (!options.ok()) return Refused(options.status());
  for (const int64_t length : options->size()) GM_PROMISE(length >= 1 && length <= 16'384);
  return true;
}

// The seeds are a JPEG with EXIF rotation, a PNG with a palette, and a WebP with alpha.
Seeds ImageSeeds() {
  return FromBase64(
      {"/9j/4AAQSkZJRgABAQAAAQABAAD/4QAiRXhpZgAATU0AKgAAAAgAAQESAAMAAAABAAYAAAAAAAD/2wBDACgc"
       "HiMeGSgjISMtKygwPGRBPDc3PHtYXUlkkYCZlo+AjIqgtObDoKrarYqMyP/L2u71////m8H////6/+b9//j/"
       "wAALCAADAAQBAREA/8QAFAABAAAAAAAAAAAAAAAAAAAAA//EABgQAQEAAwAAAAAAAAAAAAAAAAECABGB/9oA"
       "CAEBAAA/AGIidhIcz//Z",
       "iVBORw0KGgoAAAANSUhEUgAAAAQAAAADAgMAAADJmkZVAAAADFBMVEWOvoaihI2kbYsnJR5YkmEMAAAADklE"
       "QVR4nGPYyxDAwAYABK0BFCPnE1wAAAAASUVORK5CYII=",
       "UklGRlwAAABXRUJQVlA4TE8AAAAvAkAAEC+gmJEkSGEExuPa/a8/z4KoBYCA8ekLYfl/OYShkI0kyGVfj835"
       "MxwKWYDJP4Rx5JhDsgUFRXJbv3fgs++gIG0DFndP2SL6H/IHAA=="});
}

// The seeds are a stereo WAV and a FLAC.
Seeds SoundSeeds() {
  return FromBase64(
      {"UklGRkQAAABXQVZFZm10IBAAAAABAAIAQB8AAAB9AAAEABAAZGF0YSAAAAAKCAoIPSc9JzE/MT/FTsVOtU+1"
       "T4g/iD9WIlYiYQRhBA==",
       "ZkxhQwAAACIQABAAAAAmAAAmA+gA8AAAABA5R99qEGT7e7CfL9Y9U/rMhAAAKCAAAAByZWZlcmVuY2UgbGli"
       "RkxBQyAxLjUuMCAyMDI1MDIxMQAAAAD/+GUIAA/YFAgKF2kC6XcVsz2c7bGeuUnuE2lJ+i3nhib2c4DcZQ=="});
}

Seeds ProcessorSeeds() {
  return {R"({"size": {"shortest_edge": 9}, "crop_pct": 0.9, "image_mean": [1], "image_std": 2})",
          R"({"input_size": [3, 8, 8], "mean": [0, 0, 1], "std": [1, 2, 3]})",
          R"({"feature_extractor_type": "Whisper", "sampling_rate": 8000, "n_fft": 200})"};
}

}  // namespace

std::vector<Target> MediaTargets() {
  return {{"image", CheckImage, ImageSeeds},
          {"sound", CheckSound, SoundSeeds},
          {"processor", CheckProcessor, ProcessorSeeds}};
}

}  // namespace gradmesh::fuzz
