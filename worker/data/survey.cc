#include "worker/data/survey.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"
#include "common/job/class_key.h"
#include "re2/re2.h"
#include "worker/data/features/missing_values.h"
#include "worker/data/features/tokenizer.h"
#include "worker/data/hash.h"
#include "worker/data/media_inputs.h"
#include "worker/data/media_profile.h"
#include "worker/data/pipeline.h"

namespace gradmesh::data {
namespace {

constexpr size_t kMostDistinct = 100'000;
// This limits the distinct values of all columns together. The label is always counted in full.
constexpr size_t kMostCounted = 5'000'000;
constexpr int kTextsShown = 4;

// Returns the size of a list, and of its first item at each depth.
std::vector<size_t> ShapeOf(Cell cell) {
  std::vector<size_t> shape;
  for (; cell.is_list(); cell = cell.items().empty() ? Cell() : cell.items()[0]) {
    shape.push_back(cell.items().size());
  }
  return shape;
}

bool HasShape(const Cell& cell, std::span<const size_t> shape) {
  if (shape.empty()) return !cell.is_list() && cell.kind() != Cell::Kind::kObject;
  return cell.is_list() && cell.items().size() == shape[0] &&
         std::ranges::all_of(cell.items(),
                             [&](const Cell& item) { return HasShape(item, shape.subspan(1)); });
}

// Returns whether a number is a quantity. A long run of digits is an id, which no double holds
// exactly.
bool IsAmount(double number, std::string_view word) {
  if (word == "true" || word == "false") return false;
  return std::abs(number) < 0x1p53 || (std::abs(number) <= std::numeric_limits<float>::max() &&
                                       word.find_first_of(".,eE") != std::string_view::npos);
}

bool IsGroupedFraction(std::string_view word) {
  static const LazyRE2 grouped = {R"([-+]?\d{1,3}((,\d{3})+\.|([' \x{a0}\x{202f}]\d{3})+[.,])\d+)"};
  return RE2::FullMatch(word, *grouped);
}

class ColumnProfile {
 public:
  ColumnProfile(const std::string& name, size_t most_distinct) : most_distinct_(most_distinct) {
    if (IsUtf8(name)) column_.set_name(name);
    column_.set_counts_rows(true);
  }

  void Add(FileSystem& files, const Cell& cell, RowBlock& block) {
    // A file's name is counted as text too, since the file may not exist.
    if (SurveyMediaCell(files, cell, block.file(), column_) && !cell.is_text()) return;
    const std::optional<double> number = NumberIn(cell, block.file().marks);
    if (!number || (last_ && *number != *last_ + 1)) column_.set_counts_rows(false);
    last_ = number;
    if (cell.is_list()) return AddList(cell);
    if (cell.kind() == Cell::Kind::kObject) return AddObject(cell, block.file());
    const absl::StatusOr<std::string_view> read = WordOf(cell, block);
    if (!read.ok() && !number) return column_.set_irregular(column_.irregular() + 1);
    const std::string_view word = read.ok() ? *read : block.Keep(absl::StrFormat("%.16e", *number));
    if (word.empty()) return column_.set_missing(column_.missing() + 1);
    if (number && IsAmount(*number, word)) {
      AddNumber(*number, WithoutCommaZeros(word, block.file().marks));
    } else {
      AddText(word);
      if (IsGroupedFraction(word) && grouped_++ == 0) first_grouped_ = word;
    }
  }

  // Amounts such as 1,200.5 would otherwise pass for categories or classes.
  absl::Status CheckGrouping() const {
    if (grouped_ == 0 || 2 * grouped_ + column_.numbers() <= column_.texts()) {
      return absl::OkStatus();
    }
    return BadInput("the column ", Quoted(column_.name()), " groups digits, as in ",
                    Quoted(first_grouped_), "; set data.thousands to that mark");
  }

  v1::DataSurvey::Column Finish() {
    column_.set_distinct(std::ssize(counts_));
    for (const auto& [key, count] : counts_) {
      column_.set_rarest(column_.rarest() == 0 ? count : std::min(column_.rarest(), count));
      column_.set_commonest(std::max(column_.commonest(), count));
    }
    return column_;
  }

 private:
  // Counts a value by its ClassKey, as a label's classes would be told apart.
  void Count(std::string_view word) {
    if (counts_.size() < most_distinct_) ++counts_[StableHash(ClassKey(word))];
  }

  void AddNumber(double number, std::string_view word) {
    column_.set_numbers(column_.numbers() + 1);
    Count(word);
    if (number != std::trunc(number) || std::abs(number) >= 0x1p53) return;
    column_.set_integers(column_.integers() + 1);
    if (word.size() > 1 && word[0] == '0' && absl::ascii_isdigit(word[1])) {
      column_.set_padded(column_.padded() + 1);
    }
  }

  void AddText(std::string_view word) {
    column_.set_texts(column_.texts() + 1);
    column_.set_text_bytes(column_.text_bytes() + std::ssize(word));
    column_.set_text_words(column_.text_words() + 1 + std::ranges::count(word, ' '));
    Count(word);
    if (column_.distinct_texts_size() < kTextsShown &&
        std::ranges::count(column_.distinct_texts(), word) == 0) {
      column_.add_distinct_texts(word);
    }
  }

  void AddObject(const Cell& cell, const FileFacts& file) {
    const Cell indices = cell.Member("indices");
    if (!indices.is_list()) return column_.set_irregular(column_.irregular() + 1);
    column_.set_sparse(column_.sparse() + 1);
    const auto is_zero = [](const Cell& index) { return NumberIn(index, {}) == 0; };
    if (file.first_index > 0 && std::ranges::any_of(indices.items(), is_zero)) {
      column_.set_counts_from_zero(true);
    }
  }

  void AddList(const Cell& cell) {
    const std::vector<size_t> shape = ShapeOf(cell);
    if (!HasShape(cell, shape)) return column_.set_irregular(column_.irregular() + 1);
    column_.set_list_depth(std::max(column_.list_depth(), static_cast<int>(shape.size())));
    if (shape.back() > 0) column_.set_filled_lists(column_.filled_lists() + 1);
    if (!shape_) shape_ = shape;
    if (shape != *shape_) column_.set_lists_vary(true);
    if (HasText(cell)) return column_.set_text_lists(column_.text_lists() + 1);
    column_.set_number_lists(column_.number_lists() + 1);
  }

  bool HasText(const Cell& cell) {
    if (cell.kind() == Cell::Kind::kReal && cell.real() != std::trunc(cell.real())) {
      column_.set_lists_have_fractions(true);
    }
    if (!cell.is_list()) return cell.is_text();
    return std::ranges::any_of(cell.items(), [&](const Cell& item) { return HasText(item); });
  }

  size_t most_distinct_;
  v1::DataSurvey::Column column_;
  absl::flat_hash_map<uint64_t, int64_t> counts_;
  int64_t grouped_ = 0;
  std::string first_grouped_;
  std::optional<double> last_;
  std::optional<std::vector<size_t>> shape_;
};

}  // namespace

absl::StatusOr<v1::DataSurvey> Survey(FileSystem& files, const v1::DataSpec& spec,
                                      const std::string& label, bool is_of_training) {
  GM_ASSIGN_OR_RETURN(const std::vector<InputFile> inputs, ListInputs(files, spec));
  ReadOptions options = {.spec = spec, .wanted = {label}, .wants_all = true};
  GM_RETURN_IF_ERROR(CheckClassFolders(inputs, options));
  options.usual_marks = ShownMarks(files, inputs, options);
  std::vector<ColumnProfile> profiles;
  BadRows bad_rows(spec.max_bad_rows());
  const MissingValues missing_values(spec);
  v1::DataSurvey survey;
  survey.set_has_decimal_commas(true);
  for (const InputFile& input : inputs) {
    if (is_of_training && input.split != kTrain) continue;
    GM_ASSIGN_OR_RETURN(const auto source, OpenInput(files, input, options));
    if (source->facts().marks.decimal != ',') survey.set_has_decimal_commas(false);
    const std::vector<std::string>& columns = source->facts().columns;
    while (profiles.size() < columns.size()) {
      profiles.emplace_back(
          columns[profiles.size()],
          profiles.empty() ? SIZE_MAX : std::min(kMostDistinct, kMostCounted / columns.size()));
    }
    // The other files must have the columns of the first.
    options.wanted = columns;
    options.wants_all = false;
    options.numeric = {columns.begin(), columns.end()};
    const auto commit = [&](RowBlock& block, int /*thread*/, double /*share*/) {
      for (int64_t row = 0; row < block.rows(); ++row) {
        if (block.faults().contains(row)) continue;
        survey.set_rows(survey.rows() + 1);
        for (size_t i = 0; i < profiles.size(); ++i) {
          profiles[i].Add(files, block.cells(row)[i], block);
        }
      }
      return bad_rows.Add(block);
    };
    GM_RETURN_IF_ERROR(ForEachBlock(
        *source, /*threads=*/2, [&](RowBlock& block, int) { missing_values.Clear(block); },
        commit));
  }
  for (ColumnProfile& profile : profiles) {
    GM_RETURN_IF_ERROR(profile.CheckGrouping());
    *survey.add_columns() = profile.Finish();
  }
  return survey;
}

}  // namespace gradmesh::data
