#include "worker/data/features/class_numbers.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/job/class_key.h"

namespace gradmesh::data {
namespace {

// Heads are limited because each of their classes gets a name, which takes memory.
constexpr int64_t kWidestHead = 1 << 24;
constexpr int64_t kNoNumber = -1;

// Returns each label's position among the names. An exact match wins over one that differs in
// letter case.
std::vector<int64_t> PositionsAmong(const std::vector<std::string>& labels,
                                    const std::vector<std::string>& names) {
  std::vector<int64_t> positions(labels.size(), kNoNumber);
  std::vector<bool> is_taken(names.size());
  for (const bool ignores_case : {false, true}) {
    const auto key_of = [&](const std::string& name) {
      return ignores_case ? absl::AsciiStrToLower(name) : ClassKey(name);
    };
    absl::flat_hash_map<std::string, int64_t> free;
    for (int64_t i = 0; i < std::ssize(names); ++i) {
      if (!is_taken[i]) free.try_emplace(key_of(names[i]), i);
    }
    for (size_t i = 0; i < labels.size(); ++i) {
      if (positions[i] != kNoNumber) continue;
      if (const auto name = free.extract(key_of(labels[i]))) {
        is_taken[positions[i] = name.mapped()] = true;
      }
    }
  }
  return positions;
}

// Writes each label over the name at its position. Labels with no position take the first free
// ones.
std::vector<std::string> Placed(const std::vector<std::string>& labels,
                                const std::vector<int64_t>& positions,
                                std::vector<std::string> names, int64_t reserved) {
  std::vector<bool> is_taken(names.size());
  for (const int64_t position : positions) {
    if (position != kNoNumber) is_taken[position] = true;
  }
  int64_t next = 0;
  for (size_t i = 0; i < labels.size(); ++i) {
    while (positions[i] == kNoNumber && (is_taken[next] || next == reserved)) ++next;
    names[positions[i] == kNoNumber ? next++ : positions[i]] = labels[i];
  }
  return names;
}

}  // namespace

std::vector<std::string> NumberClasses(std::vector<std::string> labels, const FeatureUse& use) {
  const int64_t count = std::ssize(labels);
  if (count > use.classes || use.classes > kWidestHead) return labels;
  // A label must not get the number that the model's loss ignores, if there is room elsewhere.
  const int64_t reserved =
      count < use.classes && use.ignored_id < use.classes ? use.ignored_id : kNoNumber;
  const std::vector<int64_t> by_name = PositionsAmong(labels, use.class_names);
  const int64_t unnamed = std::ranges::count(by_name, kNoNumber);
  if (unnamed == 0 && !use.class_names.empty()) {
    return Placed(labels, by_name, use.class_names, reserved);
  }

  std::vector<std::string> numerals(use.classes);
  for (int64_t i = 0; i < use.classes; ++i) numerals[i] = absl::StrCat(i);
  const std::vector<int64_t> by_value = PositionsAmong(labels, numerals);
  if (std::ranges::count(by_value, kNoNumber) == 0) {
    return Placed(labels, by_value, std::move(numerals), reserved);
  }

  if (unnamed < count) return Placed(labels, by_name, use.class_names, reserved);
  if (reserved >= 0 && reserved < count) {
    labels.insert(labels.begin() + reserved, absl::StrCat(reserved));
  }
  return labels;
}

}  // namespace gradmesh::data
