#include "worker/data/formats/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "re2/re2.h"

namespace gradmesh::data {
namespace {

// Fails unless the groups have three digits, or two as in India.
bool RemoveThousands(std::string& text, const NumberMarks& marks) {
  if (marks.thousands == " ") absl::StrReplaceAll({{"\u00a0", " "}, {"\u202f", " "}}, &text);
  if (!absl::StrContains(text, marks.thousands)) return true;
  static const LazyRE2 grouped = {R"([-+]?[1-9]\d{0,2}(_\d{2,3})*_\d{3}([.,]\d*)?)"};
  if (!RE2::FullMatch(absl::StrReplaceAll(text, {{marks.thousands, "_"}}), *grouped)) return false;
  absl::StrReplaceAll({{marks.thousands, ""}}, &text);
  return true;
}

std::optional<double> ParseAnyForm(std::string text, const NumberMarks& marks) {
  if (absl::EqualsIgnoreCase(text, "true")) return 1;
  if (absl::EqualsIgnoreCase(text, "false")) return 0;
  if (text.starts_with("\u2212")) text.replace(0, 3, "-");
  if (!marks.thousands.empty() && !RemoveThousands(text, marks)) return std::nullopt;
  if (marks.decimal != '.' && absl::StrContains(text, '.')) return std::nullopt;
  std::ranges::replace(text, marks.decimal, '.');
  double number = 0;
  const bool is_hexadecimal = text.find_first_of("xX") != std::string::npos;
  if (is_hexadecimal || !absl::SimpleAtod(text, &number)) return std::nullopt;
  return number;
}

}  // namespace

bool CouldBeGrouped(std::string_view text) {
  static const LazyRE2 grouped = {R"([-+\x{2212}]?[1-9]\d{0,2}[.,]\d{3})"};
  return text.size() > 4 && !absl::ascii_isdigit(text[text.size() - 4]) &&
         RE2::FullMatch(text, *grouped);
}

std::optional<double> ParseNumber(std::string_view text, const NumberMarks& marks) {
  if (marks.is_assumed && CouldBeGrouped(text)) return std::nullopt;
  if (marks.decimal == '.') {
    double number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error == std::errc() && end == text.data() + text.size()) return number;
  }
  return ParseAnyForm(std::string(text), marks);
}

std::optional<double> NumberIn(const Cell& cell, const NumberMarks& marks) {
  switch (cell.kind()) {
    case Cell::Kind::kText:
      return ParseNumber(cell.text(), marks);
    case Cell::Kind::kReal:
      return cell.real();
    case Cell::Kind::kInteger:
    case Cell::Kind::kFlag:
      return static_cast<double>(cell.integer());
    default:
      return std::nullopt;
  }
}

bool IsMissingNumber(const Cell& cell) {
  constexpr std::array kWords = {"na", "n/a", "#n/a", "<na>", "nan", "null", "none"};
  return cell.is_missing() || (cell.kind() == Cell::Kind::kReal && std::isnan(cell.real())) ||
         std::ranges::any_of(
             kWords, [&](const char* word) { return absl::EqualsIgnoreCase(cell.text(), word); });
}

absl::Status NotANumber(const Cell& cell, std::string_view expected) {
  static const LazyRE2 with_marks = {R"([-+]?\d*([.,' \x{a0}\x{202f}]\d+)+)"};
  std::string_view advice;
  if (RE2::FullMatch(cell.text(), *with_marks)) {
    advice = "; data.decimal and data.thousands say how numbers are written";
  } else if (cell.text().starts_with('[')) {
    advice = "; to read a list from text, give the feature a separator";
  }
  return cell.Unexpected(absl::StrCat(expected, advice));
}

}  // namespace gradmesh::data
