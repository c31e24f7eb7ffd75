#include "common/job/class_key.h"

#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/text.h"
#include "re2/re2.h"

namespace gradmesh {
namespace {

// A shorter word is more likely meant as it is written than a float32 with all its digits.
constexpr size_t kShortestWidenedFloat = 15;

// Programs write some numbers with an exponent, and a float32's 0.1 as 0.10000000149011612. Returns
// such a number as a person would write it, and an empty string for any other word.
std::string InPlainNotation(std::string_view word) {
  static const LazyRE2 scientific = {R"(-?[1-9](\.\d{1,16})?[eE][-+]\d\d)"};
  const bool has_exponent = word.size() > 4 && absl::StrContains("eE", word[word.size() - 4]) &&
                            RE2::FullMatch(word, *scientific);
  const bool is_long = word.size() >= kShortestWidenedFloat && absl::StrContains(word, '.');
  double number = 0;
  if ((!has_exponent && !is_long) || !absl::SimpleAtod(word, &number)) return "";
  const bool is_widened = is_long && number != std::trunc(number) && std::isfinite(number) &&
                          static_cast<float>(number) == number && FormatNumber(number) == word;
  // From 2^53 on, two whole numbers may be one double.
  if ((!has_exponent && !is_widened) || std::abs(number) >= 0x1p53) return "";
  std::array<char, 128> text;
  const auto write = [&](auto value) {
    return std::to_chars(text.begin(), text.end(), value, std::chars_format::fixed).ptr;
  };
  return {text.data(), is_widened ? write(static_cast<float>(number)) : write(number)};
}

}  // namespace

std::string ClassKey(std::string_view word) {
  std::string storage;
  return std::string(ClassKey(word, storage));
}

std::string_view ClassKey(std::string_view word, std::string& storage) {
  std::string_view key = absl::StripPrefix(word, "+");
  storage = InPlainNotation(key);
  if (!storage.empty()) return storage;
  const size_t point = key.find_last_not_of('0');
  if (point > 0 && point != std::string_view::npos && key[point] == '.') key = key.substr(0, point);
  if (key == "-0") key = "0";
  double number = 0;
  return key.size() == word.size() || absl::SimpleAtod(word, &number) ? key : word;
}

std::optional<double> ClassValue(std::string_view word) {
  double value = 0;
  if (!absl::SimpleAtod(word, &value) || !(std::abs(value) < 0x1p53)) return std::nullopt;
  return value + 0.0;
}

}  // namespace gradmesh
