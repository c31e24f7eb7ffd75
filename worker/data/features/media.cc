// The encoders of `image` and `audio` features. Each file is decoded once here, to find the broken
// ones, and is stored as it is. Ranks decode it again for each batch.

#include "common/job/media.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/rules.h"
#include "worker/data/features/column_writer.h"
#include "worker/data/features/encoder.h"
#include "worker/data/features/row_shapes.h"
#include "worker/data/formats/media_cells.h"
#include "worker/data/media/image.h"
#include "worker/data/media/image_tensor.h"
#include "worker/data/media/options.h"
#include "worker/data/media/processor.h"
#include "worker/data/media/sound.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kLargestProcessor = 16'000'000;

class MediaEncoder : public Encoder {
 public:
  using Encoder::Encoder;

  void Append(const RowBlock& block, const FeatureChunk& chunk,
              const RowSplits& row_splits) override {
    for (int64_t row = 0; row < block.rows(); ++row) {
      if (!row_splits[row]) continue;
      extents_.Append(*row_splits[row], bytes_.count(*row_splits[row]));
      bytes_.Append(*row_splits[row], chunk.words[chunk.ValuesOf(row).begin]);
    }
  }

 protected:
  using Sizes = std::array<int64_t, 2>;

  // Decodes a file, and returns the sizes that Check needs.
  virtual absl::StatusOr<Sizes> Measure(std::string_view file) const = 0;

  // The row must not be bad in this feature.
  static Sizes SizesOf(const FeatureChunk& chunk, int64_t row) {
    const int64_t file = chunk.ValuesOf(row).begin;
    return {chunk.indices[2 * file], chunk.indices[2 * file + 1]};
  }

  absl::Status FinishFiles() {
    for (const Split split : {kTrain, kEval}) extents_.Append(split, bytes_.count(split));
    GM_RETURN_IF_ERROR(extents_.Finish());
    return bytes_.Finish();
  }

 private:
  absl::StatusOr<int32_t> ReadCell(const Cell& cell, RowBlock& block,
                                   FeatureChunk& chunk) const final {
    GM_RETURN_IF_ERROR(ReadValue(cell, block, chunk));
    return RowForm::kSingle;
  }

  absl::Status ReadValue(const Cell& cell, RowBlock& block, FeatureChunk& chunk) const final {
    GM_ASSIGN_OR_RETURN(const MediaFile file, ReadMediaFile(setup_.files.files, cell, block));
    const absl::StatusOr<Sizes> sizes = Measure(file.bytes);
    if (!sizes.ok()) {
      return file.path.empty() ? sizes.status() : Annotate(Printable(file.path), sizes.status());
    }
    chunk.words.push_back(file.bytes);
    chunk.indices.insert(chunk.indices.end(), sizes->begin(), sizes->end());
    return absl::OkStatus();
  }

  ColumnWriter<char> bytes_{setup_.files, kValues};
  ColumnWriter<int64_t> extents_{setup_.files, kExtents};
};

class ImageEncoder final : public MediaEncoder {
 public:
  ImageEncoder(FeatureSetup setup, v1::ImageSpec options)
      : MediaEncoder(std::move(setup)), options_(std::move(options)) {}

  void Check(RowBlock& block, const FeatureChunk& chunk) override {
    for (int64_t row = 0; options_.size().empty() && row < block.rows(); ++row) {
      if (block.faults().contains(row)) continue;
      const Sizes size = SizesOf(chunk, row);
      if (!first_size_) first_size_ = size;
      if (size == *first_size_ || !other_size_.ok()) continue;
      other_size_ =
          BadInput(block.Place(row, setup_.columns[0]), ": the image has ", size[1], " x ", size[0],
                   " pixels, and those before it ", (*first_size_)[1], " x ", (*first_size_)[0],
                   "; give the feature a \"size\" or a \"processor\"");
    }
  }

  absl::StatusOr<v1::FeatureSummary> Finish(std::vector<std::string>& /*warnings*/) override {
    // The job is at fault and not the row, so `max_bad_rows` does not excuse this.
    GM_RETURN_IF_ERROR(other_size_);
    v1::FeatureSummary summary;
    v1::ImageSpec& image = *summary.mutable_image() = options_;
    if (first_size_) image.mutable_size()->Assign(first_size_->begin(), first_size_->end());
    summary.set_form(v1::FeatureSummary::NUMBERS);
    for (const int64_t size : ImageShape(image)) summary.add_shape(size);
    GM_RETURN_IF_ERROR(FinishFiles());
    return summary;
  }

 private:
  absl::StatusOr<Sizes> Measure(std::string_view file) const override {
    GM_ASSIGN_OR_RETURN(const Image image, DecodeImage(file, options_));
    return Sizes{image.height, image.width};
  }

  const v1::ImageSpec options_;
  // These two are used only if the options have no size.
  std::optional<Sizes> first_size_;
  absl::Status other_size_;
};

class AudioEncoder final : public MediaEncoder {
 public:
  AudioEncoder(FeatureSetup setup, v1::AudioSpec options)
      : MediaEncoder(std::move(setup)),
        options_(std::move(options)),
        shapes_(setup_, {.length = options_.has_length() ? std::optional(options_.length())
                                                         : std::nullopt}) {}

  void Check(RowBlock& block, const FeatureChunk& chunk) override {
    if (options_.has_log_mel()) return;
    lists_.Clear();
    for (int64_t row = 0, end = 0; row < block.rows(); ++row) {
      if (!block.faults().contains(row)) end += SizesOf(chunk, row)[0];
      lists_.ends.push_back(end);
      lists_.forms.push_back(RowForm::kFlatList);
    }
    shapes_.Check(block, lists_);
  }

  void Append(const RowBlock& block, const FeatureChunk& chunk,
              const RowSplits& row_splits) override {
    MediaEncoder::Append(block, chunk, row_splits);
    for (int64_t row = 0; !options_.has_log_mel() && row < block.rows(); ++row) {
      if (!row_splits[row]) continue;
      const int64_t samples = shapes_.Add(lists_, row, *row_splits[row]).size();
      if (row_splits[row] == kTrain) training_samples_ += samples;
    }
  }

  absl::StatusOr<v1::FeatureSummary> Finish(std::vector<std::string>& warnings) override {
    v1::FeatureSummary summary;
    *summary.mutable_audio() = options_;
    summary.set_form(v1::FeatureSummary::NUMBERS);
    summary.set_train_values(training_samples_);
    if (options_.has_log_mel()) {
      summary.add_shape(options_.log_mel().bins());
      summary.add_shape(options_.length() / options_.log_mel().hop());
      if (options_.channels() == "last") summary.mutable_shape()->SwapElements(0, 1);
    } else {
      GM_RETURN_IF_ERROR(shapes_.Finish(summary, warnings));
    }
    GM_RETURN_IF_ERROR(FinishFiles());
    return summary;
  }

 private:
  absl::StatusOr<Sizes> Measure(std::string_view file) const override {
    GM_ASSIGN_OR_RETURN(const Sound sound, DecodeSound(file, options_.max_samples()));
    const int64_t count = SampleCount(sound, options_);
    if (count <= kMostSamplesInRow) return Sizes{count, 1};
    return BadInput("the sound has ", FormatCount(count),
                    " samples at the feature's rate, but the ", "limit is ",
                    FormatCount(kMostSamplesInRow), "; set max_length to cut it");
  }

  const v1::AudioSpec options_;
  RowShapes shapes_;
  // For RowShapes, this chunk has the current block's rows as lists of samples, without values.
  FeatureChunk lists_;
  int64_t training_samples_ = 0;
};

// Returns the complete options for training. Without a processor, the job inherits those of the
// model that it starts from.
template <typename Options>
absl::StatusOr<Options> OptionsToTrainWith(const FeatureSetup& setup, const Options& stated,
                                           const Options& earlier,
                                           absl::StatusOr<Options> (*parse)(std::string_view)) {
  if (!stated.has_processor()) return CompleteOptions(stated, earlier, setup.use.input_shape);
  GM_ASSIGN_OR_RETURN(
      const std::string text,
      AsBadInput(ReadFile(setup.files.files, stated.processor(), kLargestProcessor)));
  const absl::StatusOr<Options> base = parse(text);
  GM_RETURN_IF_ERROR(Annotate("the processor " + Printable(stated.processor()), base.status()));
  return CompleteOptions(stated, *base, setup.use.input_shape);
}

// Checks the options in a model's manifest, which anyone could have edited.
absl::Status CheckSavedOptions(const v1::FeatureSummary& saved) {
  v1::Feature feature;
  if (saved.has_image()) *feature.mutable_image() = saved.image();
  if (saved.has_audio()) *feature.mutable_audio() = saved.audio();
  if (!IsMedia(feature)) return absl::OkStatus();
  absl::Status status = ApplyRules(feature);
  if (status.ok()) status = ResolveMedia(feature);
  return status.ok() ? status : BadInput("the model has invalid options: ", status.message());
}

const v1::FeatureSummary& EarlierOrEmpty(const FeatureSetup& setup) {
  return setup.earlier != nullptr ? *setup.earlier : v1::FeatureSummary::default_instance();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Encoder>> MakeImageEncoder(FeatureSetup setup) {
  const v1::ImageSpec& stated = setup.feature.image();
  v1::ImageSpec options = EarlierOrEmpty(setup).image();
  GM_RETURN_IF_ERROR(CheckSavedOptions(EarlierOrEmpty(setup)));
  if (setup.is_inference) {
    options.clear_augment();
    if (stated.has_max_pixels()) options.set_max_pixels(stated.max_pixels());
    GM_ASSIGN_OR_RETURN(options, CompleteOptions(options, {}, {}));
  } else {
    GM_ASSIGN_OR_RETURN(options, OptionsToTrainWith(setup, stated, options, ParseImageProcessor));
  }
  return std::make_unique<ImageEncoder>(std::move(setup), std::move(options));
}

absl::StatusOr<std::unique_ptr<Encoder>> MakeAudioEncoder(FeatureSetup setup) {
  const v1::AudioSpec& stated = setup.feature.audio();
  v1::AudioSpec options = EarlierOrEmpty(setup).audio();
  GM_RETURN_IF_ERROR(CheckSavedOptions(EarlierOrEmpty(setup)));
  if (setup.is_inference) {
    if (stated.has_max_samples()) options.set_max_samples(stated.max_samples());
    GM_ASSIGN_OR_RETURN(options, CompleteOptions(options, {}, {}));
  } else {
    GM_ASSIGN_OR_RETURN(options, OptionsToTrainWith(setup, stated, options, ParseAudioProcessor));
  }
  return std::make_unique<AudioEncoder>(std::move(setup), std::move(options));
}

}  // namespace gradmesh::data
