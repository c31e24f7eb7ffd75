#include "common/base/text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "utf8_validity.h"

namespace gradmesh {
namespace {

constexpr size_t kLongestQuote = 80;
constexpr size_t kMostChoices = 16;

// Returns the bytes of the character that `text` starts with, or 0 if it must be escaped.
size_t PrintableLength(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return absl::ascii_isprint(lead) ? 1 : 0;
  const size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (length > text.size() || !IsUtf8(text.substr(0, length))) return 0;
  const bool c1_control = lead == 0xc2 && static_cast<unsigned char>(text[1]) < 0xa0;
  return c1_control ? 0 : length;
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const bool differs = absl::ascii_tolower(letter) != absl::ascii_tolower(b[j]);
      const size_t best = std::min({row[j] + 1, row[j + 1] + 1, diagonal + differs});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

}  // namespace

bool IsAscii(std::string_view text) {
  uint64_t all = 0;
  for (uint64_t word = 0; text.size() >= sizeof(word); text.remove_prefix(sizeof(word))) {
    std::memcpy(&word, text.data(), sizeof(word));
    all |= word;
  }
  for (const char letter : text) all |= static_cast<uint8_t>(letter);
  return (all & 0x8080808080808080) == 0;
}

bool IsUtf8(std::string_view text) { return utf8_range::IsStructurallyValid(text); }

std::string Printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = PrintableLength(text);
    if (length > 0) {
      result += text.substr(0, length);
    } else if (text[0] == '\n' || text[0] == '\t') {
      result += text[0] == '\n' ? "\\n" : "\\t";
    } else {
      absl::StrAppendFormat(&result, "\\x%02x", static_cast<unsigned char>(text[0]));
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string Quoted(std::string_view text) {
  return absl::StrCat("\"", Printable(text.substr(0, kLongestQuote)),
                      text.size() > kLongestQuote ? "...\"" : "\"");
}

std::string Suggest(std::string_view word, std::vector<std::string> choices) {
  if (choices.empty()) return "there are none to choose from";
  word = word.substr(0, kLongestQuote);
  std::vector<std::pair<size_t, std::string>> ranked;
  ranked.reserve(choices.size());
  for (const std::string& choice : choices) {
    ranked.emplace_back(EditDistance(word, choice.substr(0, kLongestQuote)), choice);
  }
  std::ranges::sort(ranked);

  const bool many = choices.size() > kMostChoices;
  choices.resize(std::min(choices.size(), kMostChoices));
  for (size_t i = 0; i < choices.size(); ++i) {
    choices[i] = Printable(many ? ranked[i].second : choices[i]);
  }
  const auto& [distance, nearest] = ranked.front();
  const bool close = 2 * distance <= std::max(word.size(), nearest.size());
  return absl::StrCat(close ? absl::StrCat("did you mean ", Quoted(nearest), "? The ") : "the ",
                      many ? "nearest" : "choices", " are: ", absl::StrJoin(choices, ", "));
}

std::string FormatShape(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

std::string FormatCount(int64_t count) {
  std::string text = absl::StrCat(count);
  for (int64_t at = std::ssize(text) - 3; at > (count < 0); at -= 3) text.insert(at, ",");
  return text;
}

std::string Counted(int64_t count, std::string_view noun) {
  return absl::StrCat(FormatCount(count), " ", noun, count == 1 ? "" : "s");
}

std::string FormatBytes(double bytes) {
  constexpr std::array kUnits = {"B", "kB", "MB", "GB", "TB", "PB"};
  size_t unit = 0;
  for (; bytes >= 1000 && unit + 1 < kUnits.size(); ++unit) bytes /= 1000;
  return absl::StrFormat("%.*f %s", unit == 0 ? 0 : 1, bytes, kUnits[unit]);
}

std::string FormatNumber(double number) {
  if (number == std::trunc(number) && std::abs(number) < 1e18) {
    return absl::StrCat(static_cast<int64_t>(number));
  }
  std::array<char, 32> text;
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

}  // namespace gradmesh
