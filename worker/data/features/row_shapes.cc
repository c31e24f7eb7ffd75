#include "worker/data/features/row_shapes.h"

#include <algorithm>

#include "common/base/random.h"
#include "common/base/text.h"
#include "common/compiler/ir/known_sizes.h"

namespace gradmesh::data {

RowShapes::RowShapes(const FeatureSetup& setup, Rules rules)
    : setup_(setup), rules_(rules), offsets_(setup.files, kOffsets) {
  if (!setup.is_inference) return;
  const v1::FeatureSummary& model = *setup.earlier;
  expects_list_ = is_list_ = model.is_list() && !model.shape().empty();
  rules_.mixes = is_list_;
  if (!is_list_) return;
  item_shape_.emplace(model.shape().begin() + 1, model.shape().end());
  const FeatureUse::OtherLengths others = setup.use.other_lengths;
  rules_.varies = model.lengths_key() != 0 || (rules_.pads && others == FeatureUse::kTakesAny);
  rules_.pads &= others == FeatureUse::kPadsShorter;
  if (!rules_.varies && !rules_.length) model_length_ = model.shape(0);
}

void RowShapes::Check(RowBlock& block, const FeatureChunk& chunk) {
  const bool all_single = std::ranges::count(chunk.forms, RowForm::kSingle) == block.rows();
  if (all_single && expects_list_ == false) return;
  for (int64_t row = 0; row < block.rows(); ++row) {
    if (block.faults().contains(row)) continue;
    const absl::Status status = CheckRow(chunk, row);
    if (!status.ok()) {
      block.Reject(row, setup_.columns[0], status);
    } else if (chunk.ValuesOf(row).size() > most_values_) {
      most_values_ = chunk.ValuesOf(row).size();
      place_of_most_ = block.Place(row, setup_.columns[0]);
    }
  }
}

absl::Status RowShapes::CheckRow(const FeatureChunk& chunk, int64_t row) {
  const int32_t form = chunk.forms[row];
  const bool is_list = form != RowForm::kSingle;
  const std::string_view source =
      setup_.is_inference ? ", as in training" : ", as in the rows before";
  const auto unexpected = [&](std::string_view expected) {
    return BadInput("found ", is_list ? "a list" : "a single value", ", but expected ", expected,
                    source);
  };
  if (!rules_.mixes && expects_list_.value_or(is_list) != is_list) {
    return unexpected(is_list ? "a single value" : "a list");
  }
  expects_list_ = expects_list_.value_or(false) || is_list;
  const std::span<const int64_t> shape = chunk.ItemShape(form);
  if (form != RowForm::kEmptyList) {
    if (!item_shape_) item_shape_.emplace(shape.begin(), shape.end());
    if (!std::ranges::equal(shape, *item_shape_)) {
      return BadInput("found items of the shape ", FormatShape(shape), ", but expected ",
                      FormatShape(*item_shape_), source);
    }
  }
  if (!model_length_) return absl::OkStatus();
  const int64_t length = chunk.ValuesOf(row).size() / Product(shape);
  if (length == *model_length_ || (length < *model_length_ && rules_.pads)) return absl::OkStatus();
  return BadInput("found ", Counted(length, "item"), ", but expected ", *model_length_, source);
}

Range RowShapes::AddList(const FeatureChunk& chunk, int64_t row, Split split) {
  if (!std::exchange(is_list_, true)) {
    // The rows so far turn out to be lists of one.
    for (const Split each : {kTrain, kEval}) {
      for (int64_t i = 0; i < values_[each]; ++i) {
        offsets_.Append(each, i);
        NoteLength(1, each);
      }
    }
  }
  Range values = chunk.ValuesOf(row);
  const int64_t item = Product(chunk.ItemShape(chunk.forms[row]));
  const int64_t length = std::min(values.size() / item, rules_.length.value_or(INT64_MAX));
  values.end = values.begin + length * item;
  offsets_.Append(split, values_[split]);
  values_[split] += values.size();
  NoteLength(length, split);
  return values;
}

void RowShapes::NoteLength(int64_t length, Split split) {
  ++(setup_.DecidesSizes(split) ? lengths_in_training_ : other_lengths_)[length];
  shortest_ = std::min(shortest_, length);
  longest_ = std::max(longest_, length);
  lengths_key_ = RandomBits(lengths_key_, length);
}

void RowShapes::WarnOfLongerRows(int64_t longest_known, std::vector<std::string>& warnings) const {
  int64_t rows = 0;
  for (const auto& [length, count] : other_lengths_) rows += length > longest_known ? count : 0;
  if (rows == 0 || !setup_.use.sizes_positions) return;
  warnings.push_back(absl::StrCat(
      "in ", Counted(rows, "row"), setup_.is_inference ? "" : " for evaluation", ", ",
      Quoted(setup_.files.name), " has more than the ", Counted(longest_known, "position"),
      " of training; later positions are unseen, and read as zeros"));
}

absl::Status RowShapes::Finish(v1::FeatureSummary& summary, std::vector<std::string>& warnings) {
  if (!is_list_) {
    if (rules_.length) return BadInput("\"length\" is for lists, but its rows hold single values");
    if (!setup_.feature.columns().empty()) summary.add_shape(setup_.feature.columns_size());
    return absl::OkStatus();
  }
  if (!item_shape_) return BadInput("all its lists are empty");
  const std::optional<int64_t> fixed = rules_.length ? rules_.length : model_length_;
  const bool varies = !fixed && (rules_.varies || shortest_ != longest_);
  // Variables may have been sized by the longest row of an earlier model.
  const bool has_earlier = varies && setup_.earlier && setup_.earlier->lengths_key() != 0 &&
                           !setup_.earlier->shape().empty();
  summary.set_is_list(true);
  summary.add_shape(
      fixed.value_or(std::max<int64_t>(longest_, has_earlier ? setup_.earlier->shape(0) : 1)));
  summary.mutable_shape()->Add(item_shape_->begin(), item_shape_->end());
  if (varies) {
    summary.set_lengths_key(lengths_key_ | 1);
    if (most_values_ == Product(summary.shape())) {
      summary.set_longest_place(Printable(place_of_most_));
    }
    int64_t longest_known = has_earlier ? LongestKnownRow(*setup_.earlier) : 1;
    if (!has_earlier && setup_.use.saved_positions <= longest_) {
      longest_known = std::max(longest_known, setup_.use.saved_positions);
    }
    if (!lengths_in_training_.empty()) {
      longest_known = std::max(longest_known, lengths_in_training_.rbegin()->first);
    }
    summary.set_longest_in_training(longest_known);
    WarnOfLongerRows(longest_known, warnings);
    summary.set_shortest(std::min(shortest_, longest_));
  }
  for (const Split split : {kTrain, kEval}) offsets_.Append(split, values_[split]);
  return offsets_.Finish();
}

}  // namespace gradmesh::data
