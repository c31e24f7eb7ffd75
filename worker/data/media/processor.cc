#include "worker/data/media/processor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/rules.h"
#include "nlohmann/json.hpp"
#include "re2/re2.h"

namespace gradmesh::data {
namespace {

using nlohmann::json;

// A processor's settings, which remember the keys that have been read. A value of the wrong type
// throws a json::exception.
class Settings {
 public:
  explicit Settings(const json& object) : object_(object) {}

  // Returns null if the key is absent.
  const json& Get(const std::string& key) {
    static const json* const null = new json();
    read_.insert(key);
    return object_.contains(key) ? object_.at(key) : *null;
  }
  bool Has(const std::string& key) { return !Get(key).is_null(); }
  template <typename T>
  T GetOr(const std::string& key, const T& otherwise) {
    return Has(key) ? Get(key).get<T>() : otherwise;
  }
  void Ignore(std::initializer_list<std::string> keys) { read_.insert(keys); }

  // Returns the processor's class, or an empty string.
  std::string Type() {
    return GetOr("image_processor_type", GetOr<std::string>("feature_extractor_type", ""));
  }

  absl::Status Require(const std::string& key) {
    if (Has(key)) return absl::OkStatus();
    return BadInput(
        "it lacks ", Quoted(key),
        "; load the processor in transformers, and use what its save_pretrained writes");
  }
  absl::Status Unsupported(const std::string& key) {
    const json& value = Get(key);
    const bool is_flat = std::ranges::none_of(value, &json::is_structured);
    const std::string text = is_flat ? value.dump() : "";
    return BadInput(
        "it asks for ", Quoted(key), is_flat && text.size() < 80 ? ": " + Printable(text) : "",
        ", which gradmesh cannot do; state the feature's options instead of a processor");
  }
  absl::Status CheckAllWereRead() {
    Ignore({"processor_class", "_processor_class", "transformers_version", "model_input_names"});
    for (const auto& [key, value] : object_.items()) {
      if (!read_.contains(key) && !value.is_null() && value != false) return Unsupported(key);
    }
    return absl::OkStatus();
  }

 private:
  const json& object_;
  std::set<std::string> read_;
};

// The index is Pillow's number for the filter.
constexpr std::array<std::string_view, 6> kPillowFilters = {"nearest", "lanczos", "bilinear",
                                                            "bicubic", "box",     "hamming"};

// Returns a length in pixels, rounded down. One that is out of range stays so, for ApplyRules.
int64_t WholeLength(double length) {
  return length >= 1 && length < 1e9 ? static_cast<int64_t>(length) : -1;
}

std::vector<double> NumbersOf(const json& value) {
  if (!value.is_array()) return {value.get<double>()};
  std::vector<double> numbers;
  for (const json& item : value) numbers.push_back(item.get<double>());
  return numbers;
}

void SetLengths(const std::vector<double>& lengths, google::protobuf::RepeatedField<int64_t>& out) {
  out.Clear();
  for (const double length : lengths) out.Add(WholeLength(length));
}

// Returns a height and a width, or only the length of the shorter side.
absl::StatusOr<std::vector<double>> SizeIn(Settings& settings, const std::string& key,
                                           bool number_is_square) {
  GM_RETURN_IF_ERROR(settings.Require(key));
  const json& size = settings.Get(key);
  if (size.is_number()) return std::vector<double>(number_is_square ? 2 : 1, size.get<double>());
  if (size.is_array() && size.size() == 2) return NumbersOf(size);
  const auto stated = size.size() - std::ranges::count_if(size, &json::is_null);
  Settings sides(size);
  if (stated == 1 && sides.Has("shortest_edge")) return NumbersOf(sides.Get("shortest_edge"));
  if (stated != 2 || !sides.Has("height") || !sides.Has("width")) return settings.Unsupported(key);
  return std::vector<double>{sides.GetOr("height", 0.0), sides.GetOr("width", 0.0)};
}

absl::Status ReadResizing(Settings& settings, v1::ImageSpec& image) {
  // A file does not say what its class adds to the settings, so those classes are listed here.
  static const LazyRE2 by_shorter_side = {
      "^(Bit|ChineseCLIP|CLIP|ConvNext|Levit|MobileNet|MobileViT|PoolFormer)"};
  static const LazyRE2 with_own_steps = {
      "^(Chameleon|DepthPro|Emu3|ImageGPT|Perceiver|PPDoc|Sapiens|SegGpt|Step3|UVDoc|Video|Vivit)"};
  const std::string type = settings.Type();
  if (RE2::PartialMatch(type, *with_own_steps)) {
    return BadInput("its class ", Quoted(type), " has steps of its own, which gradmesh cannot do; ",
                    "state the feature's options instead of a processor");
  }
  settings.Ignore({"size", "crop_size", "crop_pct", "resample", "default_to_square"});
  image.set_crop_rounding("down");
  const bool crops = settings.GetOr("do_center_crop", settings.Has("crop_size"));
  if (crops) {
    GM_ASSIGN_OR_RETURN(const auto crop, SizeIn(settings, "crop_size", true));
    if (crop.size() != 2) return settings.Unsupported("crop_size");
    SetLengths(crop, *image.mutable_size());
  }
  if (!settings.GetOr("do_resize", true)) {
    if (crops) image.add_resize(0);
    return absl::OkStatus();
  }
  // The oldest files, those of ViT, leave out their bilinear filter.
  if (!type.empty() && !type.starts_with("ViT")) GM_RETURN_IF_ERROR(settings.Require("resample"));
  const auto filter = settings.GetOr<size_t>("resample", 2);
  if (filter >= kPillowFilters.size()) return settings.Unsupported("resample");
  image.set_interpolation(kPillowFilters[filter]);

  const bool is_square =
      settings.GetOr("default_to_square", !RE2::PartialMatch(type, *by_shorter_side));
  GM_ASSIGN_OR_RETURN(std::vector<double> size, SizeIn(settings, "size", is_square));
  if (settings.Has("crop_pct")) {
    if (size.size() == 2 && size[0] != size[1]) return settings.Unsupported("crop_pct");
    // Without a crop of its own, `size` is the crop. ConvNeXt does not crop from 384 pixels on.
    const std::vector<double> square(2, size[0]);
    if (!crops) SetLengths(square, *image.mutable_size());
    const bool stretches = !crops && size[0] >= 384;
    size = stretches ? square : std::vector{size[0] / settings.GetOr("crop_pct", 1.0)};
  } else if (type.starts_with("Levit") && size.size() == 1) {
    size[0] *= 256.0 / 224;
  }
  SetLengths(size, *image.mutable_resize());
  if (image.size().empty() && size.size() == 2) SetLengths(size, *image.mutable_size());
  return absl::OkStatus();
}

absl::Status ReadNormalizing(Settings& settings, v1::ImageSpec& image) {
  const bool rescales = settings.GetOr("do_rescale", true);
  const double factor = settings.GetOr("rescale_factor", 1.0 / 255);
  image.set_rescale(rescales ? factor : 1);
  // MobileViT's processor is the one that may swap channels, and it never normalises.
  const bool may_swap = settings.Has("do_flip_channel_order") || settings.Has("do_flip_channels");
  if (settings.GetOr("do_flip_channel_order", settings.GetOr("do_flip_channels", false))) {
    image.set_color("bgr");
  }
  settings.Ignore({"image_mean", "image_std", "do_flip_channels"});
  std::vector<double> mean = {0};
  std::vector<double> deviation = {1};
  if (settings.GetOr("do_normalize", true) && !may_swap) {
    GM_RETURN_IF_ERROR(settings.Require("image_mean"));
    GM_RETURN_IF_ERROR(settings.Require("image_std"));
    mean = NumbersOf(settings.Get("image_mean"));
    deviation = NumbersOf(settings.Get("image_std"));
    // With this key, EfficientNet's processor divides by the deviation twice.
    if (settings.GetOr("include_top", false)) {
      for (double& value : deviation) value *= value;
    }
  }
  if (settings.GetOr("rescale_offset", false) && rescales) {
    for (double& value : mean) value += 1;
  }
  image.mutable_mean()->Assign(mean.begin(), mean.end());
  image.mutable_std()->Assign(deviation.begin(), deviation.end());
  return absl::OkStatus();
}

// The other keys of timm's config describe the model.
absl::Status ReadTimmConfig(Settings settings, v1::ImageSpec& image) {
  for (const char* key : {"input_size", "mean", "std"}) {
    if (!settings.Has(key)) return BadInput("it lacks ", Quoted(key));
  }
  const std::vector<double> shape = NumbersOf(settings.Get("input_size"));
  if (shape.size() != 3 || (shape[0] != 1 && shape[0] != 3)) {
    return settings.Unsupported("input_size");
  }
  if (shape[0] == 1) image.set_color("gray");
  SetLengths({shape[1], shape[2]}, *image.mutable_size());
  const double share = settings.GetOr("crop_pct", 0.875);
  const auto mode = settings.GetOr<std::string>("crop_mode", "center");
  if (mode == "squash") {
    SetLengths({shape[1] / share, shape[2] / share}, *image.mutable_resize());
  } else if (mode == "center" && shape[1] == shape[2]) {
    SetLengths({shape[1] / share}, *image.mutable_resize());
  } else {
    return settings.Unsupported(mode == "center" ? "input_size" : "crop_mode");
  }
  image.set_interpolation(settings.GetOr<std::string>("interpolation", "bicubic"));
  for (const double value : NumbersOf(settings.Get("mean"))) image.add_mean(value);
  for (const double value : NumbersOf(settings.Get("std"))) image.add_std(value);
  return absl::OkStatus();
}

absl::Status ReadImageSettings(const json& object, v1::ImageSpec& image) {
  for (const char* key : {"data_config", "pretrained_cfg"}) {
    if (object.contains(key)) return ReadTimmConfig(Settings(object.at(key)), image);
  }
  if (object.contains("input_size")) return ReadTimmConfig(Settings(object), image);
  Settings settings(object.contains("image_processor") ? object.at("image_processor") : object);
  if (settings.Has("sampling_rate")) return BadInput("it is for audio, not for images");
  GM_RETURN_IF_ERROR(ReadResizing(settings, image));
  GM_RETURN_IF_ERROR(ReadNormalizing(settings, image));
  // These keys change no pixel. The first two are about a segmentation's labels.
  settings.Ignore({"do_reduce_labels", "reduce_labels", "do_convert_rgb", "data_format",
                   "input_data_format", "return_tensors", "device", "disable_grouping",
                   "image_seq_length", "_valid_processor_keys"});
  return settings.CheckAllWereRead();
}

absl::Status ReadAudioSettings(const json& object, v1::AudioSpec& audio) {
  Settings settings(object.contains("feature_extractor") ? object.at("feature_extractor") : object);
  GM_RETURN_IF_ERROR(settings.Require("sampling_rate"));
  audio.set_rate(WholeLength(settings.GetOr("sampling_rate", 0.0)));
  for (const char* key : {"padding_value", "dither"}) {
    if (settings.GetOr(key, 0.0) != 0) return settings.Unsupported(key);
  }
  if (settings.GetOr<std::string>("padding_side", "right") != "right") {
    return settings.Unsupported("padding_side");
  }
  settings.Ignore({"return_attention_mask"});
  if (!settings.Type().starts_with("Whisper")) {
    if (settings.GetOr("feature_size", 1.0) != 1) return settings.Unsupported("feature_size");
    audio.set_normalize(settings.GetOr("do_normalize", true));
    return settings.CheckAllWereRead();
  }
  v1::AudioSpec::LogMel& frames = *audio.mutable_log_mel();
  frames.set_bins(WholeLength(settings.GetOr("feature_size", 80.0)));
  frames.set_window(WholeLength(settings.GetOr("n_fft", 400.0)));
  frames.set_hop(WholeLength(settings.GetOr("hop_length", 160.0)));
  audio.set_length(WholeLength(settings.GetOr("chunk_length", 30.0) * audio.rate()));
  // Whisper's extractor computes these from the others, and normalises only when a call asks.
  settings.Ignore({"n_samples", "nb_max_frames", "mel_filters", "do_normalize"});
  return settings.CheckAllWereRead();
}

template <typename Options>
absl::StatusOr<Options> ParseProcessor(std::string_view text,
                                       absl::Status (*read)(const json&, Options&)) {
  const json object = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!object.is_object()) return BadInput("it is not a JSON object");
  Options options;
  try {
    GM_RETURN_IF_ERROR(read(object, options));
  } catch (const json::exception& error) {
    return BadInput("a setting has the wrong type: ", Printable(error.what()));
  }
  // The field that ApplyRules marks is not one of the job's.
  if (const absl::Status status = ApplyRules(options); !status.ok()) {
    return BadInput("it gives an invalid ", FieldOf(status), ": ", status.message());
  }
  return options;
}

}  // namespace

absl::StatusOr<v1::ImageSpec> ParseImageProcessor(std::string_view text) {
  return ParseProcessor(text, ReadImageSettings);
}

absl::StatusOr<v1::AudioSpec> ParseAudioProcessor(std::string_view text) {
  return ParseProcessor(text, ReadAudioSettings);
}

}  // namespace gradmesh::data
