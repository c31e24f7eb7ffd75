#include "common/compiler/frontend/class_weights.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "absl/strings/match.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/class_key.h"

namespace gradmesh {
namespace {

absl::StatusOr<int64_t> ClassAt(const std::string& key, int64_t count) {
  const double position = ClassValue(key).value_or(-1);
  if (position >= 0 && position < count && position == std::floor(position)) return position;
  return BadInput("class_weight names the class ", key, ", but classes are from 0 to ", count - 1);
}

absl::StatusOr<int64_t> ClassNamed(const std::string& key, const v1::Feature& feature,
                                   const v1::FeatureSummary& labels, int64_t count) {
  const auto& names = labels.classes();
  const std::optional<double> number = ClassValue(key);
  auto found = std::ranges::find(names, key);
  if (found == names.end()) {
    found = std::ranges::find_if(names, [&](const std::string& name) {
      const bool is_flag = name == "true" || name == "false";
      return number ? ClassValue(name) == number : is_flag && absl::EqualsIgnoreCase(name, key);
    });
  }
  if (found != names.end()) return found - names.begin();
  // A number can only be a position if no class is called by a number. A class that the output has,
  // but the data lacks, is called by its position. The positions of a category follow its counts,
  // so no key means one.
  const auto is_number = [](const std::string& name) { return ClassValue(name).has_value(); };
  absl::StatusOr<int64_t> position = ClassAt(key, count);
  if (feature.has_label() && position.ok() &&
      (std::ranges::none_of(names, is_number) || *position >= names.size() ||
       names[*position].empty())) {
    return position;
  }
  std::vector<std::string> known(names.begin(), names.end());
  std::erase(known, "");
  return BadInput(
      "class_weight names the label ", Quoted(key),
      feature.has_label() ? ", which no training row has; " : ", which is not in the vocabulary; ",
      Suggest(key, known));
}

}  // namespace

absl::StatusOr<std::vector<double>> WeightsOfClasses(const v1::LossSpec& loss,
                                                     const v1::Feature& feature,
                                                     const v1::FeatureSummary& labels,
                                                     int64_t count) {
  const bool by_label = !loss.class_weight_by_position();
  if (by_label && feature.category().has_buckets()) {
    return BadInput("class_weight needs classes, but ", Quoted(loss.label()),
                    " is hashed into buckets; make it a label feature");
  }
  const auto class_of = [&](const std::string& key) -> absl::StatusOr<int64_t> {
    if (by_label && (feature.has_label() || feature.has_category())) {
      return ClassNamed(key, feature, labels, count);
    }
    // The labels -1 and +1 of a binary cross-entropy are its classes 0 and 1.
    if (loss.loss().has_binary_crossentropy() && ClassValue(key) == -1) return 0;
    const auto column = std::ranges::find(feature.columns(), key);
    if (by_label && column != feature.columns().end()) return column - feature.columns().begin();
    return ClassAt(key, count);
  };
  std::multimap<std::string, double> given(loss.class_weight_by_name().begin(),
                                           loss.class_weight_by_name().end());
  for (const auto& [key, weight] : loss.class_weight()) given.emplace(absl::StrCat(key), weight);
  std::vector<double> weights(count, 1);
  std::map<int64_t, std::string> keys;
  for (const auto& [key, weight] : given) {
    GM_ASSIGN_OR_RETURN(const int64_t number, class_of(key));
    if (number >= count) return ClassAt(absl::StrCat(number), count).status();
    if (const auto [other, is_new] = keys.try_emplace(number, key); !is_new) {
      return BadInput("class_weight names one class twice, as ", other->second, " and as ", key);
    }
    weights[number] = weight;
  }
  return weights;
}

}  // namespace gradmesh
