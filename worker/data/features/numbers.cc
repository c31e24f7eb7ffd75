// The encoders of `number` and `id` features.

#include <array>
#include <cmath>

#include "common/compiler/ir/known_sizes.h"
#include "worker/data/features/extremes.h"
#include "worker/data/features/row_shapes.h"
#include "worker/data/features/statistics.h"

namespace gradmesh::data {
namespace {

// Stores values as they are.
template <typename T>
class PlainEncoder : public Encoder {
 public:
  PlainEncoder(FeatureSetup setup, RowShapes::Rules rules)
      : Encoder(std::move(setup)), shapes_(setup_, rules), values_(setup_.files, kValues) {
    summary_.set_is_float64(setup_.feature.number().dtype() == "float64");
  }

  void Check(RowBlock& block, const FeatureChunk& chunk) final { shapes_.Check(block, chunk); }

  void Append(const RowBlock& block, const FeatureChunk& chunk,
              const RowSplits& row_splits) override {
    for (int64_t row = 0; row < block.rows(); ++row) {
      if (!row_splits[row]) continue;
      const Range kept = shapes_.Add(chunk, row, *row_splits[row]);
      for (int64_t i = kept.begin; i < kept.end; ++i) {
        extremes_.Add(Store(*row_splits[row], chunk.numbers[i]), i);
      }
    }
    extremes_.WriteTo(summary_, [&](int64_t i) {
      const int64_t row = std::ranges::upper_bound(chunk.ends, i) - chunk.ends.begin();
      const int64_t position = i - chunk.ValuesOf(row).begin;
      return block.Place(row, setup_.columns[position % std::ssize(setup_.columns)]);
    });
  }

 protected:
  // Returns the value as it is stored.
  double Store(Split split, double value) {
    if (summary_.is_float64()) {
      float64_values_.Append(split, value);
      return value;
    }
    values_.Append(split, static_cast<T>(value));
    return static_cast<double>(static_cast<T>(value));
  }

  // shapes_.Finish must have been called.
  absl::StatusOr<v1::FeatureSummary> FinishValues(v1::FeatureSummary::Form form) {
    summary_.set_form(form);
    summary_.set_train_values(values_.count(kTrain) + float64_values_.count(kTrain));
    if (shapes_.has_padding(summary_)) {
      extremes_.AddAt(static_cast<double>(summary_.pad_value()),
                      "the pad_value of column " + Quoted(setup_.feature.column()), summary_);
    }
    GM_RETURN_IF_ERROR(summary_.is_float64() ? float64_values_.Finish() : values_.Finish());
    return summary_;
  }

  RowShapes shapes_;
  ColumnWriter<T> values_;
  // A float64 feature writes its files through this writer instead of `values_`.
  ColumnWriter<double> float64_values_{setup_.files, kValues};
  Extremes extremes_;
  v1::FeatureSummary summary_;
};

class IdEncoder final : public PlainEncoder<int64_t> {
 public:
  IdEncoder(FeatureSetup setup, RowShapes::Rules rules, int64_t& largest_known)
      : PlainEncoder(std::move(setup), rules), largest_known_(largest_known) {
    largest_known_ = std::max(largest_known_, setup_.use.saved_rows - 1);
    if (setup_.earlier && !setup_.is_inference) {
      largest_known_ = std::max(largest_known_, LargestKnownId(*setup_.earlier));
    }
  }

  void Append(const RowBlock& block, const FeatureChunk& chunk,
              const RowSplits& row_splits) override {
    PlainEncoder::Append(block, chunk, row_splits);
    const v1::Feature::Id& options = setup_.feature.id();
    for (int64_t row = 0; row < block.rows(); ++row) {
      if (!row_splits[row] || !setup_.DecidesSizes(*row_splits[row])) continue;
      Range kept = chunk.ValuesOf(row);
      if (options.has_length()) {
        const int64_t room = options.length() * Product(chunk.ItemShape(chunk.forms[row]));
        kept.end = std::min(kept.end, kept.begin + room);
      }
      for (int64_t i = kept.begin; i < kept.end; ++i) {
        largest_known_ = std::max(largest_known_, static_cast<int64_t>(chunk.numbers[i]));
      }
    }
  }

  absl::StatusOr<v1::FeatureSummary> Finish(std::vector<std::string>& warnings) override {
    GM_RETURN_IF_ERROR(shapes_.Finish(summary_, warnings));
    summary_.set_pad_value(setup_.feature.id().pad_value());
    summary_.set_largest_in_training(largest_known_);
    if (shapes_.pads_in_training(summary_)) {
      summary_.set_largest_in_training(std::max(largest_known_, summary_.pad_value()));
    }
    CountUnseen(warnings);
    return FinishValues(v1::FeatureSummary::IDS);
  }

 private:
  // Counts the ids beyond an embedding table of no stated size. They are not counted if another
  // table, which states its size, must refuse them.
  void CountUnseen(std::vector<std::string>& warnings) {
    const FeatureUse& use = setup_.use;
    const int64_t known = summary_.largest_in_training();
    const int64_t padding = shapes_.has_padding(summary_) ? summary_.pad_value() : 0;
    const int64_t largest = std::max(padding, static_cast<int64_t>(summary_.largest().value()));
    if (use.sized_with.empty() || largest <= known ||
        largest >= use.stated_rows.value_or(INT64_MAX)) {
      return;
    }
    int64_t unseen = 0;
    values_.Rewrite(
        [&](Split, int64_t, std::span<int64_t> ids) {
          unseen += std::ranges::count_if(ids, [&](int64_t id) { return id > known; });
        },
        /*keeps_changes=*/false);
    // A pad_value that only these rows need is beyond the table too.
    summary_.set_larger_in_evaluation(unseen + (padding > known ? 1 : 0));
    if (unseen == 0) return;
    warnings.push_back(absl::StrCat(
        "read ", Counted(unseen, "id"), " of ", Quoted(setup_.files.name),
        setup_.is_inference ? "" : " for evaluation",
        " as unseen, with a vector of zeros: the embedding table ends at ", known, ", and ",
        summary_.largest().place(), " has ", Quoted(FormatNumber(summary_.largest().value()))));
  }

  absl::Status ReadValue(const Cell& cell, RowBlock& block, FeatureChunk& chunk) const override {
    GM_ASSIGN_OR_RETURN(const int64_t id, ReadInteger(cell, block.file().marks));
    chunk.numbers.push_back(static_cast<double>(id));
    return absl::OkStatus();
  }

  int64_t& largest_known_;
};

class NumberEncoder : public PlainEncoder<float> {
 public:
  explicit NumberEncoder(FeatureSetup setup) : PlainEncoder(std::move(setup), {.pads = false}) {}

  absl::StatusOr<v1::FeatureSummary> Finish(std::vector<std::string>& warnings) final {
    GM_RETURN_IF_ERROR(shapes_.Finish(summary_, warnings));
    if (summary_.shape().empty()) summary_.add_shape(1);
    if (setup_.use.pads_with_ignored_id) summary_.set_pad_value(setup_.use.ignored_id);
    GM_RETURN_IF_ERROR(WriteValues());
    return FinishValues(v1::FeatureSummary::NUMBERS);
  }

 protected:
  virtual absl::Status WriteValues() { return absl::OkStatus(); }

  const v1::Feature::Number& options() const { return setup_.feature.number(); }

 private:
  absl::Status ReadValue(const Cell& cell, RowBlock& block, FeatureChunk& chunk) const final {
    const absl::StatusOr<double> number = ReadNumber(cell, block.file().marks);
    if (!number.ok() && !IsMissingNumber(cell)) return number.status();
    if (!number.ok() && !options().has_missing()) {
      return cell.Unexpected("a finite number; to fill such cells in, give the feature `missing`");
    }
    chunk.numbers.push_back(number.ok() ? *number : NAN);
    return absl::OkStatus();
  }
};

// Keeps numbers as doubles until their statistics are known, since float32 may lose the digits in
// which large numbers differ.
class ScalingEncoder final : public NumberEncoder {
 public:
  explicit ScalingEncoder(FeatureSetup setup)
      : NumberEncoder(std::move(setup)), raw_(setup_.files, "raw") {}

  void Append(const RowBlock& block, const FeatureChunk& chunk,
              const RowSplits& row_splits) override {
    for (int64_t row = 0; row < block.rows(); ++row) {
      if (!row_splits[row]) continue;
      const Range kept = shapes_.Add(chunk, row, *row_splits[row]);
      const int64_t width = shapes_.inner_size() > 0 ? shapes_.inner_size() : kept.size();
      if (std::ssize(statistics_) < width) statistics_.resize(width);
      for (int64_t i = kept.begin, position = 0; i < kept.end; ++i) {
        const double value = chunk.numbers[i];
        raw_.Append(*row_splits[row], value);
        if (row_splits[row] == kTrain && !std::isnan(value)) statistics_[position].Add(value);
        if (++position == width) position = 0;
      }
    }
  }

 private:
  bool IsFlatAndRagged() const { return summary_.lengths_key() != 0 && shapes_.inner_size() == 0; }

  void Learn() {
    if (IsFlatAndRagged()) {
      // If lists vary in length in training, all their positions share one set of statistics.
      const int64_t width = std::max<int64_t>(1, shapes_.length_in_training().value_or(1));
      for (size_t i = 1; width == 1 && i < statistics_.size(); ++i) {
        statistics_[0].Merge(statistics_[i]);
      }
      statistics_.resize(width);
    }
    for (const Statistics& each : statistics_) {
      const bool is_standard = options().scale() == "standard";
      if (options().has_scale()) {
        const double spread = is_standard ? each.deviation() : each.largest - each.smallest;
        summary_.add_offset(is_standard || each.count == 0 ? each.mean : each.smallest);
        summary_.add_scale(spread > 0 ? spread : 1);
      }
      if (options().has_missing()) {
        summary_.add_fill(ParseNumber(options().missing()).value_or(each.mean));
      }
    }
  }

  absl::Status WriteValues() override {
    if (setup_.earlier == nullptr) {
      Learn();
    } else {
      *summary_.mutable_offset() = setup_.earlier->offset();
      *summary_.mutable_scale() = setup_.earlier->scale();
      *summary_.mutable_fill() = setup_.earlier->fill();
    }
    const int width = std::max(summary_.scale_size(), summary_.fill_size());
    const int scaled = options().has_scale() ? width : 0;
    // Only rows that are not trained on may have other lengths than the statistics.
    const bool restarts = width > 1 && IsFlatAndRagged() &&
                          (setup_.is_inference || shapes_.length_in_training() == width);
    if ((width != 1 && !restarts && width != *summary_.shape().rbegin()) ||
        summary_.scale_size() != scaled || summary_.offset_size() != scaled ||
        summary_.fill_size() != (options().has_missing() ? width : 0)) {
      return BadInput(
          "the model has statistics for rows of another shape; set from_model to false");
    }
    std::array<std::shared_ptr<const std::string_view>, 2> offsets;
    for (const Split split : {kTrain, kEval}) {
      if (!restarts) break;
      const FeatureFiles& own = setup_.files;
      GM_ASSIGN_OR_RETURN(const auto file, own.files.Open(own.Path(split, kOffsets)));
      GM_ASSIGN_OR_RETURN(offsets[split], file->Map());
    }
    // Items beyond the length of training have the statistics of its last position.
    const auto position_in_row = [&](Split split, int64_t index) {
      const std::span starts(reinterpret_cast<const int64_t*>(offsets[split]->data()),
                             offsets[split]->size() / sizeof(int64_t));
      const int64_t start = *std::prev(std::ranges::upper_bound(starts, index));
      return static_cast<int>(std::min<int64_t>(index - start, width - 1));
    };
    bool is_finite = true;
    raw_.Rewrite(
        [&](Split split, int64_t first, std::span<double> values) {
          auto position = static_cast<int>(first % width);
          for (double value : values) {
            if (restarts) position = position_in_row(split, first++);
            if (std::isnan(value)) value = summary_.fill(position);
            if (scaled > 0) value = (value - summary_.offset(position)) / summary_.scale(position);
            const double stored = Store(split, value);
            is_finite &= std::isfinite(stored);
            extremes_.Add(stored, 0);
            if (++position == width) position = 0;
          }
        },
        /*keeps_changes=*/false);
    extremes_.WriteTo(summary_,
                      [&](int64_t) { return "the feature " + Quoted(setup_.files.name); });
    if (!is_finite) return BadInput("a number is too far from those of training to be scaled");
    return raw_.Discard();
  }

  ColumnWriter<double> raw_;
  // Each position of the last axis has its own statistics.
  std::vector<Statistics> statistics_;
};

}  // namespace

std::unique_ptr<Encoder> MakeIdEncoder(FeatureSetup setup, int64_t& largest_known) {
  RowShapes::Rules rules;
  if (setup.feature.id().has_length()) rules.length = setup.feature.id().length();
  return std::make_unique<IdEncoder>(std::move(setup), rules, largest_known);
}

std::unique_ptr<Encoder> MakeNumberEncoder(FeatureSetup setup) {
  const v1::Feature::Number& options = setup.feature.number();
  if (options.has_scale() || options.has_missing()) {
    return std::make_unique<ScalingEncoder>(std::move(setup));
  }
  return std::make_unique<NumberEncoder>(std::move(setup));
}

}  // namespace gradmesh::data
