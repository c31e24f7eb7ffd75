#ifndef GRADMESH_COMMON_JOB_CLASS_KEY_H_
#define GRADMESH_COMMON_JOB_CLASS_KEY_H_

#include <cmath>
#include <optional>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace gradmesh {

// What tells one class or category from another. "1", "+1" and "1.0" are one, but "01", or "1.1"
// and "1.10", may be codes that differ. No digit is lost, however long a number is.
inline std::string_view ClassKey(std::string_view word) {
  std::string_view key = absl::StripPrefix(word, "+");
  const size_t point = key.find_last_not_of('0');
  if (point > 0 && point != std::string_view::npos && key[point] == '.') key = key.substr(0, point);
  if (key == "-0") key = "0";
  double number = 0;
  return key.size() == word.size() || absl::SimpleAtod(word, &number) ? key : word;
}

// The number that a class is called by, unless a double could confuse it with a neighbour.
inline std::optional<double> ClassValue(std::string_view word) {
  double value = 0;
  if (!absl::SimpleAtod(word, &value) || !(std::abs(value) < 0x1p53)) return std::nullopt;
  return value + 0.0;
}

}  // namespace gradmesh

#endif  // GRADMESH_COMMON_JOB_CLASS_KEY_H_
