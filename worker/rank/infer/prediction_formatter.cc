#include "worker/rank/infer/prediction_formatter.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "nlohmann/json.hpp"
#include "worker/data/prepared_files.h"

namespace gradmesh::rank {
namespace {

// Writes the shortest digits that identify the value: as a float32 if it is one, and in full for a
// float64 or a large whole number.
std::string JsonNumber(double value) {
  if (!std::isfinite(value)) return "null";
  std::array<char, 32> digits;
  const auto write = [&](auto number) {
    return std::string(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  };
  const bool is_float32 = std::abs(value) < 0x1p24 && static_cast<float>(value) == value;
  return is_float32 ? write(static_cast<float>(value)) : write(value);
}

float Sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

void Softmax(std::vector<float>& values) {
  const float largest = std::ranges::max(values);
  double sum = 0;
  for (float& value : values) sum += value = std::exp(value - largest);
  for (float& value : values) value = static_cast<float>(value / sum);
}

}  // namespace

std::string JsonString(std::string_view text) { return nlohmann::json(text).dump(); }

PredictionFormatter::PredictionFormatter(const checkpoint::Encoding& model,
                                         const v1::LossSpec* loss, int64_t top)
    : top_(top) {
  const auto& features = model.manifest.job().data().features();
  const auto& summaries = model.manifest.data().features();
  if (loss == nullptr || !features.contains(loss->label()) || !summaries.contains(loss->label())) {
    return;
  }
  label_ = features.at(loss->label());
  summary_ = summaries.at(loss->label());
  if (model.vocabularies.contains(summary_.vocabulary_owner())) {
    words_ = model.vocabularies.at(summary_.vocabulary_owner());
  }
  if (loss->loss().has_binary_crossentropy()) {
    kind_ = label_.has_label() && words_.size() == 2 ? Kind::kOneOfTwo : Kind::kProbabilities;
  } else if (loss->loss().has_categorical_crossentropy() ||
             loss->loss().has_sparse_categorical_crossentropy()) {
    kind_ = Kind::kClasses;
  }
  has_logits_ = loss->from_logits() && kind_ != Kind::kNumbers;
}

void PredictionFormatter::Append(std::span<const double> values, std::span<const int64_t> shape,
                                 bool last_axis_varies, std::string& json, int64_t first) const {
  if (shape.size() <= 1) {
    return AppendLastAxis(values, last_axis_varies || values.size() != 1, first, json);
  }
  json += '[';
  for (int64_t i = 0; i < shape[0]; ++i) {
    const size_t size = values.size() / shape[0];
    if (i > 0) json += ", ";
    Append(values.subspan(i * size, size), shape.subspan(1), last_axis_varies, json,
           first + i * size);
  }
  json += ']';
}

void PredictionFormatter::AppendLastAxis(std::span<const double> values, bool is_list,
                                         int64_t first, std::string& json) const {
  if (kind_ == Kind::kClasses) {
    std::vector<float> probabilities(values.begin(), values.end());
    if (has_logits_) Softmax(probabilities);
    return AppendClasses(std::move(probabilities), json);
  }
  if (is_list) json += '[';
  for (size_t i = 0; i < values.size(); ++i) {
    if (i > 0) json += ", ";
    const double value = has_logits_ ? Sigmoid(static_cast<float>(values[i])) : values[i];
    if (kind_ == Kind::kOneOfTwo) {
      AppendClasses({static_cast<float>(1 - value), static_cast<float>(value)}, json);
    } else if (kind_ == Kind::kNumbers && !summary_.scale().empty() && std::isfinite(value)) {
      const int64_t at = first + static_cast<int64_t>(i);
      const int64_t width = summary_.scale_size();
      const auto position =
          static_cast<int>(summary_.shape_size() == 1 ? std::min(at, width - 1) : at % width);
      absl::StrAppendFormat(&json, "%.10g",
                            value * summary_.scale(position) + summary_.offset(position));
    } else {
      json += JsonNumber(value);
    }
  }
  if (is_list) json += ']';
}

void PredictionFormatter::AppendClasses(std::vector<float> probabilities, std::string& json) const {
  if (!std::ranges::all_of(probabilities, [](float each) { return std::isfinite(each); })) {
    json += "null";
    return;
  }
  // An output may be wider than its label has classes.
  if (!words_.empty() && probabilities.size() > words_.size()) probabilities.resize(words_.size());
  std::vector<int64_t> ids(probabilities.size());
  std::iota(ids.begin(), ids.end(), 0);
  const int64_t count = top_ == 0 ? std::ssize(ids) : std::min(top_, std::ssize(ids));
  std::ranges::partial_sort(ids, ids.begin() + count, {},
                            [&](int64_t id) { return std::pair(-probabilities[id], id); });
  const bool has_names = !words_.empty() || label_.columns_size() == std::ssize(ids);
  const auto name_of = [&](int64_t id) {
    if (!has_names) return absl::StrCat(id);
    return words_.empty() ? label_.columns(static_cast<int>(id)) : NameOf(id);
  };
  absl::StrAppend(&json, R"({"class": )", has_names ? JsonString(name_of(ids[0])) : name_of(ids[0]),
                  R"(, "probabilities": {)");
  for (int64_t i = 0; i < count; ++i) {
    absl::StrAppend(&json, i > 0 ? ", " : "", JsonString(name_of(ids[i])), ": ",
                    JsonNumber(probabilities[ids[i]]));
  }
  json += "}}";
}

void PredictionFormatter::AppendText(std::span<const int64_t> ids, std::string& json) const {
  std::vector<std::string> tokens;
  for (const int64_t id : ids) tokens.push_back(NameOf(id));
  if (label_.text().reverse()) std::ranges::reverse(tokens);
  json += JsonString(absl::StrJoin(tokens, label_.text().split() == "characters" ? "" : " "));
}

std::string PredictionFormatter::NameOf(int64_t id) const {
  if (id < std::ssize(words_) && !words_[id].empty()) return words_[id];
  return id == data::kPaddingId ? "<padding>" : "<unseen>";
}

}  // namespace gradmesh::rank
