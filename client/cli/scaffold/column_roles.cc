#include "client/cli/scaffold/column_roles.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/base/text.h"
#include "re2/re2.h"

namespace gradmesh::cli {
namespace {

// The survey lists one more distinct text than this, so a list within the limit is complete.
constexpr int kMostMissingMarkers = 3;
constexpr int64_t kFewValues = 100;

bool IsNamedLikeAnId(const std::string& name) {
  static const LazyRE2 id = {
      R"((?i:(^|[^a-z])(id|key|code|zip|user|item|sku|index)$)|[a-z]I[dD]$)"};
  return RE2::PartialMatch(name, *id);
}

Role RoleOfLists(const SurveyedColumn& column, int64_t rows) {
  if (column.filled_lists() == 0) return {Role::kLeftOut, "its lists are empty"};
  const bool has_gaps = column.number_lists() < rows;
  if (column.list_depth() > 1 && (has_gaps || column.lists_vary())) {
    return {Role::kLeftOut, "it holds lists of lists, and not all are numbers of one shape"};
  }
  if (column.text_lists() > 0 ||
      ((column.lists_vary() || has_gaps) && !column.lists_have_fractions())) {
    return {Role::kCategories, "lists of categories"};
  }
  if (has_gaps) return {Role::kLeftOut, "only some rows have its list of numbers"};
  if (column.lists_vary()) return {Role::kSeries, "lists of numbers that vary in length"};
  return {Role::kVector, "lists of numbers"};
}

Role RoleOfNumbers(const SurveyedColumn& column, bool repeats, const std::string& values) {
  if (column.integers() < column.numbers()) return {Role::kNumber};
  if (column.padded() > 0 || IsNamedLikeAnId(column.name())) {
    if (!repeats) return {Role::kLeftOut, "its ids hardly repeat"};
    return {Role::kCategory, values + " that look like ids"};
  }
  if (!repeats || column.distinct() <= kFewValues) return {Role::kNumber};
  return {Role::kNumberAndCategory, values + " that repeat, and so may be ids"};
}

}  // namespace

bool IsNumeric(const SurveyedColumn& column) {
  static const LazyRE2 marker = {R"((?i)#?n/?a|<na>|nan|null|none|[-+]?inf|[-?.]+)"};
  return column.numbers() > 0 && column.distinct_texts_size() <= kMostMissingMarkers &&
         std::ranges::all_of(column.distinct_texts(),
                             [](const std::string& text) { return RE2::FullMatch(text, *marker); });
}

int64_t DistinctValues(const SurveyedColumn& column) {
  return column.distinct() - (IsNumeric(column) ? column.distinct_texts_size() : 0);
}

Role RoleOf(const SurveyedColumn& column, int64_t rows) {
  const int64_t filled = rows - column.missing();
  if (column.name().empty()) return {Role::kLeftOut, "it has no name"};
  if (column.name().starts_with("__index_level_")) return {Role::kLeftOut, "pandas added it"};
  if (filled == 0) return {Role::kLeftOut, "it is empty"};
  if (column.height() > 0 && 2 * column.images() > filled) return {Role::kImage, "images"};
  if (column.sample_rate() > 0 && 2 * column.sounds() > filled) return {Role::kAudio, "sounds"};
  if (column.images() + column.sounds() == filled && column.distinct() > filled / 2) {
    return {Role::kLeftOut, "its files cannot be read; a path starts in the folder of its table"};
  }
  if (column.irregular() > 0 || column.images() + column.sounds() > column.texts()) {
    return {Role::kLeftOut, "it holds objects, bytes or uneven lists of lists"};
  }
  if (column.sparse() == rows) return {Role::kSparse, "sparse vectors"};
  if (column.number_lists() + column.text_lists() > 0) return RoleOfLists(column, rows);
  if (column.sparse() > 0) return {Role::kLeftOut, "only some rows have its sparse vector"};
  if (column.distinct() == 1 && filled == rows) return {Role::kLeftOut, "all rows have one value"};
  if (column.counts_rows() && rows > kFewValues) return {Role::kLeftOut, "it is a row number"};

  const std::string values = Counted(column.distinct(), "value");
  const bool repeats = 2 * column.distinct() <= filled && column.commonest() > 1;
  if (IsNumeric(column)) return RoleOfNumbers(column, repeats, values);
  // Non-ASCII text counts as words too, since languages such as Chinese are written without spaces.
  const bool is_wordy =
      column.text_words() >= 2 * column.texts() ||
      (!column.distinct_texts().empty() && !absl::ascii_isascii(column.distinct_texts(0)[0]));
  if (is_wordy && column.texts() > column.numbers() &&
      (!repeats || column.distinct() > kFewValues)) {
    return {Role::kText, "free text"};
  }
  if (repeats) return {Role::kCategory, values};
  if (column.numbers() > column.texts()) {
    return {Role::kLeftOut,
            "it holds numbers, but also text such as " + Quoted(column.distinct_texts(0))};
  }
  return {Role::kLeftOut, "its values hardly repeat"};
}

bool HoldsClasses(const SurveyedColumn& label, const std::string& task) {
  if (!task.empty()) return task == "classify";
  if (!IsNumeric(label) || DistinctValues(label) <= 2) return true;
  if (label.integers() < label.numbers() || label.distinct() > kFewValues) return false;
  static const LazyRE2 classes = {"(?i)class|categor|type|kind|digit"};
  static const LazyRE2 amounts = {"(?i)rating|score|stars|count|price|amount|^age$|quality"};
  if (RE2::PartialMatch(label.name(), *classes)) return true;
  // Classes tend to be about equally frequent, whereas a quantity's extreme values are rare.
  return !RE2::PartialMatch(label.name(), *amounts) && label.commonest() <= 5 * label.rarest();
}

std::set<std::string> MissingMarkers(const v1::DataSurvey& survey, const std::string& task) {
  // A number feature already takes words such as "NA" as missing. Listing those would also affect
  // other columns, in which they may be real values.
  static const LazyRE2 unknown_marker = {R"((?i)[-+]?inf|[-?.]+)"};
  std::set<std::string> markers;
  for (int i = 0; i < survey.columns_size(); ++i) {
    const SurveyedColumn& column = survey.columns(i);
    const Role::Kind kind = RoleOf(column, survey.rows()).kind;
    const bool is_label = i == 0;
    if (is_label ? !IsNumeric(column) : kind != Role::kNumber && kind != Role::kNumberAndCategory) {
      continue;
    }
    const bool words_too = is_label && HoldsClasses(column, task);
    for (const std::string& marker : column.distinct_texts()) {
      if (words_too || RE2::FullMatch(marker, *unknown_marker)) markers.insert(marker);
    }
  }
  return markers;
}

}  // namespace gradmesh::cli
