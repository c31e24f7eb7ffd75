// The features `number` and `id`.

#include <cmath>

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
      : Encoder(std::move(setup)), shapes_(setup_, rules), values_(setup_.files, kValues) {}

  void Check(RowBlock& block, const Piece& piece) final { shapes_.Check(block, piece); }

  void Append(const RowBlock& block, const Piece& piece, const Fates& fates) override {
    for (int64_t row = 0; row < block.rows(); ++row) {
      if (!fates[row]) continue;
      const Range kept = shapes_.Add(piece, row, *fates[row]);
      for (int64_t i = kept.begin; i < kept.end; ++i) {
        const auto value = static_cast<T>(piece.numbers[i]);
        extremes_.Add(static_cast<double>(value), i);
        values_.Append(*fates[row], value);
      }
    }
    extremes_.Settle(summary_, [&](int64_t i) {
      const int64_t row = std::ranges::upper_bound(piece.ends, i) - piece.ends.begin();
      const int64_t position = i - piece.ValuesOf(row).begin;
      return block.Place(row, setup_.columns[position % std::ssize(setup_.columns)]);
    });
  }

 protected:
  // The shapes must be finished.
  absl::StatusOr<v1::FeatureSummary> FinishValues(v1::FeatureSummary::Form form) {
    summary_.set_form(form);
    summary_.set_train_values(values_.count(kTrain));
    if (shapes_.has_padding(summary_)) {
      extremes_.AddAt(static_cast<double>(summary_.pad_value()),
                      "the pad_value of column " + Quoted(setup_.feature.column()), summary_);
    }
    GM_RETURN_IF_ERROR(values_.Finish());
    return summary_;
  }

  RowShapes shapes_;
  ColumnWriter<T> values_;
  Extremes extremes_;
  v1::FeatureSummary summary_;
};

class IdEncoder final : public PlainEncoder<int64_t> {
 public:
  using PlainEncoder::PlainEncoder;

  absl::StatusOr<v1::FeatureSummary> Finish(std::vector<std::string>& /*warnings*/) override {
    GM_RETURN_IF_ERROR(shapes_.Finish(summary_));
    summary_.set_pad_value(setup_.feature.id().pad_value());
    // A table may have been sized by it.
    if (setup_.earlier && !setup_.is_bound) {
      extremes_.AddAt(setup_.earlier->largest().value(), "the earlier model", summary_);
    }
    return FinishValues(v1::FeatureSummary::IDS);
  }

 private:
  absl::Status ReadValue(const Cell& cell, RowBlock& block, Piece& piece) const override {
    GM_ASSIGN_OR_RETURN(const int64_t id, ReadInteger(cell, block.file().marks));
    piece.numbers.push_back(static_cast<double>(id));
    return absl::OkStatus();
  }
};

class NumberEncoder : public PlainEncoder<float> {
 public:
  explicit NumberEncoder(FeatureSetup setup) : PlainEncoder(std::move(setup), {.pads = false}) {}

  absl::StatusOr<v1::FeatureSummary> Finish(std::vector<std::string>& /*warnings*/) final {
    GM_RETURN_IF_ERROR(shapes_.Finish(summary_));
    if (summary_.shape().empty()) summary_.add_shape(1);
    GM_RETURN_IF_ERROR(WriteValues());
    return FinishValues(v1::FeatureSummary::NUMBERS);
  }

 protected:
  virtual absl::Status WriteValues() { return absl::OkStatus(); }

  const v1::Feature::Number& options() const { return setup_.feature.number(); }

 private:
  absl::Status ReadValue(const Cell& cell, RowBlock& block, Piece& piece) const final {
    const absl::StatusOr<double> number = ReadNumber(cell, block.file().marks);
    if (!number.ok() && !IsMissingNumber(cell)) return number.status();
    if (!number.ok() && !options().has_missing()) {
      return cell.Unexpected("a finite number; to fill such cells in, give the feature `missing`");
    }
    piece.numbers.push_back(number.ok() ? *number : NAN);
    return absl::OkStatus();
  }
};

// Keeps numbers in full until their statistics are known, since a float32 may lose all that
// tells large ones apart.
class ScalingEncoder final : public NumberEncoder {
 public:
  explicit ScalingEncoder(FeatureSetup setup)
      : NumberEncoder(std::move(setup)), raw_(setup_.files, "raw") {}

  void Append(const RowBlock& block, const Piece& piece, const Fates& fates) override {
    for (int64_t row = 0; row < block.rows(); ++row) {
      if (!fates[row]) continue;
      const Range kept = shapes_.Add(piece, row, *fates[row]);
      const int64_t width = shapes_.inner_size() > 0 ? shapes_.inner_size() : kept.size();
      if (std::ssize(statistics_) < width) statistics_.resize(width);
      for (int64_t i = kept.begin, position = 0; i < kept.end; ++i) {
        const double value = piece.numbers[i];
        raw_.Append(*fates[row], value);
        if (fates[row] == kTrain && !std::isnan(value)) statistics_[position].Add(value);
        if (++position == width) position = 0;
      }
    }
  }

 private:
  void Learn() {
    // The items of a list that varies in length are all of one kind.
    if (summary_.lengths_key() != 0 && shapes_.inner_size() == 0) {
      for (size_t i = 1; i < statistics_.size(); ++i) statistics_[0].Merge(statistics_[i]);
      statistics_.resize(1);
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
    if ((width != 1 && width != *summary_.shape().rbegin()) || summary_.scale_size() != scaled ||
        summary_.offset_size() != scaled ||
        summary_.fill_size() != (options().has_missing() ? width : 0)) {
      return BadInput(
          "the model has statistics for rows of another shape; set from_model to false");
    }
    bool is_finite = true;
    raw_.Rewrite(
        [&](Split split, int64_t first, std::span<double> values) {
          auto position = static_cast<int>(first % width);
          for (double value : values) {
            if (std::isnan(value)) value = summary_.fill(position);
            if (scaled > 0) value = (value - summary_.offset(position)) / summary_.scale(position);
            const auto stored = static_cast<float>(value);
            is_finite &= std::isfinite(stored);
            extremes_.Add(stored, 0);
            values_.Append(split, stored);
            if (++position == width) position = 0;
          }
        },
        /*keeps_changes=*/false);
    extremes_.Settle(summary_, [&](int64_t) { return "the feature " + Quoted(setup_.files.name); });
    if (!is_finite) return BadInput("a number is too far from those of training to be scaled");
    return raw_.Discard();
  }

  ColumnWriter<double> raw_;
  // For each position of the last axis.
  std::vector<Statistics> statistics_;
};

}  // namespace

std::unique_ptr<Encoder> MakeIdEncoder(FeatureSetup setup) {
  RowShapes::Rules rules;
  if (setup.feature.id().has_length()) rules.length = setup.feature.id().length();
  return std::make_unique<IdEncoder>(std::move(setup), rules);
}

std::unique_ptr<Encoder> MakeNumberEncoder(FeatureSetup setup) {
  const v1::Feature::Number& options = setup.feature.number();
  if (options.has_scale() || options.has_missing()) {
    return std::make_unique<ScalingEncoder>(std::move(setup));
  }
  return std::make_unique<NumberEncoder>(std::move(setup));
}

}  // namespace gradmesh::data
