#include "worker/data/formats/decimal_mark.h"

#include <optional>

#include "absl/strings/match.h"
#include "common/base/status.h"
#include "re2/re2.h"

namespace gradmesh::data {
namespace {

// A column with so many numbers and a decimal point needs no further look.
constexpr int64_t kEnoughNumbers = 100;

// Returns the mark of a file whose own numbers show none, given the `usual` marks of related files.
// Returns nothing if its doubtful cells could be read in both ways.
std::optional<char> LikelyMark(std::string_view usual, std::string_view delimiter, bool has_doubt,
                               bool has_doubtful_comma) {
  const bool knows_points = absl::StrContains(usual, '.');
  const bool knows_commas = absl::StrContains(usual, ',');
  if (knows_points && !knows_commas) return '.';
  // Files with decimal commas seldom separate their fields by commas too.
  if (knows_commas && !knows_points && delimiter != ",") return ',';
  // Files that are separated by semicolons often group digits by points.
  if (has_doubt && (knows_commas || has_doubtful_comma || delimiter == ";")) return std::nullopt;
  return '.';
}

}  // namespace

NumberMarks StatedMarks(const v1::DataSpec& spec) {
  const bool has_commas = spec.decimal() == "," || spec.thousands() == ".";
  return {has_commas ? ',' : '.', spec.thousands()};
}

bool StatesDecimalMark(const v1::DataSpec& spec) {
  return spec.has_decimal() || spec.thousands() == "." || spec.thousands() == ",";
}

DecimalMarkFinder::DecimalMarkFinder(const ReadOptions& options, FileFacts& file)
    : options_(options), file_(file) {}

void DecimalMarkFinder::Add(size_t column, std::string_view text, int64_t line) {
  static const LazyRE2 number = {R"([-+\x{2212}]?[\d.,' \x{a0}\x{202f}]*\d([eE][-+]?\d+)?)"};
  static const LazyRE2 fraction = {R"([-+\x{2212}]?\d*[.,]\d+([eE][-+]?\d+)?)"};
  static const LazyRE2 grouped_by_points = {R"([-+\x{2212}]?\d{1,3}(\.\d{3})+,\d+)"};
  if (column >= columns_.size()) columns_.resize(column + 1);
  Evidence& evidence = columns_[column];
  if (evidence.has_point && evidence.balance >= kEnoughNumbers) return;
  if (text.find_first_not_of("-?.") == std::string_view::npos) return;
  if (text.find_first_not_of("0123456789") == std::string_view::npos) {
    ++evidence.balance;
    return;
  }
  if (!RE2::FullMatch(text, *number)) {
    if (!IsMissingNumber(Cell::Text(text))) --evidence.balance;
    return;
  }
  ++evidence.balance;
  if (!RE2::FullMatch(text, *fraction)) {
    evidence.has_comma |= RE2::FullMatch(text, *grouped_by_points);
    return;
  }
  const bool is_comma = absl::StrContains(text, ',');
  if (!CouldBeGrouped(text)) {
    (is_comma ? evidence.has_comma : evidence.has_point) = true;
    return;
  }
  evidence.has_doubtful_comma |= is_comma;
  if (evidence.doubt.empty() && column < file_.columns.size()) {
    evidence.doubt = absl::StrCat(file_.Place(line), ": column ", Quoted(file_.columns[column]),
                                  ": ", Quoted(text));
  }
}

absl::Status DecimalMarkFinder::Decide(std::string_view delimiter, bool has_seen_all) {
  const Evidence own = Total(Columns::kNumbers);
  const bool is_inherited = options_.inherited && StatesDecimalMark(*options_.inherited);
  file_.shown_mark = own.mark();
  if (is_inherited || !StatesDecimalMark(options_.spec)) {
    std::string usual = is_inherited ? std::string(1, file_.marks.decimal) : options_.usual_marks;
    // An unread cell such as 3,14 may be a list. Only semicolons make a decimal comma likely.
    const std::string_view unread = Total(Columns::kUnread).mark();
    if (!own.doubt.empty() && (unread != "," || delimiter == ";")) usual += unread;
    const std::optional<char> mark =
        own.mark().empty()
            ? LikelyMark(usual, delimiter, !own.doubt.empty(), own.has_doubtful_comma)
            : own.mark()[0];
    if (!mark) {
      return BadInput(own.doubt, " could have decimals, or be a number of thousands; set ",
                      "data.decimal or data.thousands to that mark");
    }
    if (is_inherited && *mark != file_.marks.decimal) file_.marks = {};
    file_.marks.decimal = *mark;
    // A doubtful cell that comes later must not pass where an early one would have failed.
    file_.marks.is_assumed =
        !has_seen_all && own.mark().empty() &&
        !LikelyMark(usual, delimiter, /*has_doubt=*/true, /*has_doubtful_comma=*/false);
  }
  // Beside decimal commas, a point can only group digits. A file that gives no sign of such commas
  // and separates its fields by commas may just not be written as the job states.
  if (file_.marks.decimal == ',' && file_.marks.thousands.empty() &&
      (own.mark() == "," || delimiter != ",")) {
    file_.marks.thousands = ".";
  }
  return absl::OkStatus();
}

void DecimalMarkFinder::Evidence::Merge(const Evidence& other) {
  has_point |= other.has_point;
  has_comma |= other.has_comma;
  has_doubtful_comma |= other.has_doubtful_comma;
  if (doubt.empty()) doubt = other.doubt;
}

DecimalMarkFinder::Evidence DecimalMarkFinder::Total(Columns which) const {
  Evidence total;
  for (size_t i = 0; i < columns_.size(); ++i) {
    const bool is_read = i < file_.columns.size();
    if (is_read != (which == Columns::kNumbers)) continue;
    if (is_read && !options_.wants_all && !options_.numeric.contains(file_.columns[i])) continue;
    // A few numbers among words, such as a version among titles, say nothing about the others.
    if (columns_[i].balance >= 0) total.Merge(columns_[i]);
  }
  return total;
}

}  // namespace gradmesh::data
