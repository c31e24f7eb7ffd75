// The features `number` and `id`.

#include <type_traits>

#include "common/base/random.h"
#include "common/base/text.h"
#include "worker/data/features/column_writer.h"
#include "worker/data/features/encoder.h"

namespace gradmesh::data {
namespace {

template <typename T>
class NumericEncoder final : public Encoder {
 public:
  NumericEncoder(const v1::Feature& feature, const FeatureFiles& files)
      : feature_(feature), values_(files, kValues), offsets_(files, kOffsets) {}

  absl::Status Add(const InputRow& row) override {
    for (const auto& [cell, place] : row.cells) {
      if (!is_list_) is_list_ = feature_.columns().empty() && cell.AsList();
      const absl::Status status =
          *is_list_ ? AddList(cell, place, row.split) : AddValue(cell, place, row.split);
      if (!status.ok()) return Annotate(place.ToString(), status);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<EncodedFeature> Finish() override {
    v1::FeatureSummary summary;
    summary.set_form(kIds ? v1::FeatureSummary::IDS : v1::FeatureSummary::NUMBERS);
    summary.set_train_values(values_.count(kTrain));
    if (is_list_.value_or(false)) {
      GM_RETURN_IF_ERROR(FinishLists(summary));
    } else if (feature_.id().has_length()) {
      return BadInput("\"length\" is for lists, but this feature's rows hold single values");
    } else if (!kIds || !feature_.columns().empty()) {
      summary.add_shape(std::max(1, feature_.columns_size()));
    }
    extremes_.WriteTo(summary);
    GM_RETURN_IF_ERROR(values_.Finish());
    return EncodedFeature{summary};
  }

 private:
  static constexpr bool kIds = std::is_integral_v<T>;

  absl::Status AddValue(const Cell& cell, const Place& place, Split split) {
    T value;
    if constexpr (kIds) {
      GM_ASSIGN_OR_RETURN(value, cell.Integer());
    } else {
      GM_ASSIGN_OR_RETURN(value, cell.Number());
    }
    extremes_.Add(value, place);
    values_.Append(split, value);
    return absl::OkStatus();
  }

  absl::Status AddList(const Cell& cell, const Place& place, Split split) {
    const std::optional<Cell::List> list = cell.AsList();
    if (!list) return cell.Unexpected("a list, as in the rows before");
    const int64_t length =
        feature_.id().has_length() ? std::min(list->size, feature_.id().length()) : list->size;
    if (!item_shape_ && length > 0) {
      item_shape_.emplace();
      for (auto inner = (*list)[0].AsList(); inner && inner->size > 0;
           inner = (*inner)[0].AsList()) {
        item_shape_->push_back(inner->size);
      }
    }
    offsets_.Append(split, values_.count(split));
    for (int64_t i = 0; i < length; ++i) {
      GM_RETURN_IF_ERROR(AddItem((*list)[i], *item_shape_, place, split));
    }
    shortest_ = std::min(shortest_, length);
    longest_ = std::max(longest_, length);
    lengths_key_ = RandomBits(lengths_key_, length);
    return absl::OkStatus();
  }

  absl::Status AddItem(const Cell& cell, std::span<const int64_t> shape, const Place& place,
                       Split split) {
    if (shape.empty()) return AddValue(cell, place, split);
    const std::optional<Cell::List> list = cell.AsList();
    if (!list || list->size != shape[0]) {
      return cell.Unexpected(
          absl::StrCat("a list of ", shape[0], "; only the outermost list may vary in length"));
    }
    for (int64_t i = 0; i < list->size; ++i) {
      GM_RETURN_IF_ERROR(AddItem((*list)[i], shape.subspan(1), place, split));
    }
    return absl::OkStatus();
  }

  absl::Status FinishLists(v1::FeatureSummary& summary) {
    if (!item_shape_) return BadInput("all its lists are empty");
    const bool fixed = feature_.id().has_length();
    summary.add_shape(fixed ? feature_.id().length() : longest_);
    summary.mutable_shape()->Add(item_shape_->begin(), item_shape_->end());
    summary.set_pad_value(feature_.id().pad_value());
    if (!fixed && shortest_ != longest_) summary.set_lengths_key(lengths_key_ | 1);
    padding_place_ = absl::StrCat("the pad_value of column ", Quoted(feature_.column()));
    if (shortest_ < summary.shape(0)) extremes_.Add(summary.pad_value(), {.path = padding_place_});
    for (const Split split : {kTrain, kEval}) offsets_.Append(split, values_.count(split));
    return offsets_.Finish();
  }

  const v1::Feature feature_;
  ColumnWriter<T> values_;
  ColumnWriter<int64_t> offsets_;
  Extremes extremes_;
  std::string padding_place_;

  std::optional<bool> is_list_;                     // Decided by the first row.
  std::optional<std::vector<int64_t>> item_shape_;  // Decided by the first item of a list.
  int64_t shortest_ = INT64_MAX;
  int64_t longest_ = 0;
  uint64_t lengths_key_ = 0;
};

}  // namespace

std::unique_ptr<Encoder> MakeNumericEncoder(const v1::Feature& feature, const FeatureFiles& files) {
  if (feature.has_id()) return std::make_unique<NumericEncoder<int64_t>>(feature, files);
  return std::make_unique<NumericEncoder<float>>(feature, files);
}

}  // namespace gradmesh::data
