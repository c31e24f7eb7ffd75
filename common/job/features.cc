#include "common/job/features.h"

#include <algorithm>
#include <cmath>

#include "absl/log/absl_check.h"
#include "absl/strings/numbers.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/media.h"
#include "common/job/reflection.h"

namespace gradmesh {
namespace {

absl::Status ResolveFormat(v1::DataSpec& data) {
  if (data.delimiter() == "\\t") data.set_delimiter("\t");
  if (data.has_delimiter() &&
      (data.delimiter().empty() || data.delimiter().find_first_of("\"\r\n") != std::string::npos)) {
    return BadField("data.delimiter", "found ", Quoted(data.delimiter()),
                    ", but a delimiter must be one or more characters, with no quote or line end");
  }
  const std::string& mark = data.thousands();
  if (data.has_thousands() &&
      (mark.size() != 1 || mark.find_first_of(".,'_ ") != 0 || mark == data.decimal())) {
    return BadField("data.thousands", "found ", Quoted(mark),
                    ", but it must be one of . , ' _ or a space, and differ from the decimal mark");
  }
  return absl::OkStatus();
}

absl::Status ResolveColumns(const std::string& name, v1::Feature& feature) {
  if (feature.has_mask() || feature.has_shifted()) {
    if (!feature.has_column() && feature.columns().empty() && !feature.has_separator()) {
      return absl::OkStatus();
    }
    return BadInput("a ", KindName(feature), " feature is made from another, and reads no column");
  }
  if (feature.has_separator() && (feature.separator().empty() || !feature.columns().empty() ||
                                  feature.has_text() || feature.has_sparse() || IsMedia(feature))) {
    return BadInput(
        "a separator must not be empty, and works only on one column of numbers, ids, categories ",
        "or labels");
  }
  if (feature.columns().empty()) {
    if (!feature.has_column()) feature.set_column(name);
  } else if (feature.has_column()) {
    return BadInput("found both \"column\" and \"columns\"; keep one");
  } else if (!feature.has_number() && !feature.has_id()) {
    return BadInput(IsMedia(feature) ? "an " : "a ", KindName(feature),
                    " feature reads one column; only number and id features take \"columns\"");
  }
  return absl::OkStatus();
}

absl::StatusOr<const v1::Feature*> Find(const v1::DataSpec& data, const std::string& name) {
  if (data.features().contains(name)) return &data.features().at(name);
  return BadInput("there is no feature named ", Quoted(name), "; ",
                  Suggest(name, FeatureNames(data)));
}

absl::Status CheckVocabulary(const v1::DataSpec& data, const v1::Feature::Text& options) {
  const bool has_limits = options.min_count() > 1 || options.has_max_size();
  const std::array ways = {has_limits, options.has_vocabulary(), options.has_buckets(),
                           options.has_vocabulary_of()};
  if (std::ranges::count(ways, true) > 1) {
    return BadInput("keep one of: min_count and max_size; vocabulary; buckets; vocabulary_of");
  }
  if (!options.has_vocabulary_of()) return absl::OkStatus();
  GM_ASSIGN_OR_RETURN(const v1::Feature* owner, Find(data, options.vocabulary_of()));
  if ((owner->has_text() || owner->has_category()) && !WordOptions(*owner).has_vocabulary_of()) {
    return absl::OkStatus();
  }
  return BadInput("vocabulary_of must name a category or a text with a vocabulary of its own, ",
                  "which ", Quoted(options.vocabulary_of()), " is not");
}

absl::Status ResolveText(v1::Feature::Text& text) {
  if (!text.has_lowercase()) text.set_lowercase(text.split() == "words");
  if (text.has_length() && text.has_max_length()) {
    return BadInput("found both \"length\" and \"max_length\"; keep one");
  }
  const int markers = (text.start() ? 1 : 0) + (text.end() ? 1 : 0);
  if ((text.has_length() || text.has_max_length()) &&
      text.length() + text.max_length() <= markers) {
    return BadInput("its length leaves no room beside the start and end tokens; make it longer");
  }
  return absl::OkStatus();
}

absl::Status CheckDerived(const v1::DataSpec& data, const v1::Feature& feature) {
  const std::string name = SourceOf(feature);
  GM_ASSIGN_OR_RETURN(const v1::Feature* source, Find(data, name));
  if (feature.has_shifted() && (!source->has_text() || source->text().start())) {
    return BadInput(Quoted(name), " must be a text feature without \"start\", which the copy adds");
  }
  if (source->has_sparse() || source->has_mask() || source->has_shifted() || source->has_image()) {
    return BadInput(source->has_image() ? "an " : "a ", KindName(*source), " feature has no mask",
                    source->has_shifted() ? " of its own; name the text that it is made from" : "");
  }
  if (feature.mask().by_value() && !source->has_id()) {
    return BadInput("by_value works only on the mask of an id feature");
  }
  return absl::OkStatus();
}

absl::Status ResolveFeature(v1::DataSpec& data, const std::string& name) {
  v1::Feature& feature = data.mutable_features()->at(name);
  GM_RETURN_IF_ERROR(ResolveColumns(name, feature));
  if (feature.has_mask() || feature.has_shifted()) return CheckDerived(data, feature);
  if (IsMedia(feature)) return ResolveMedia(feature);
  if (feature.has_text()) GM_RETURN_IF_ERROR(ResolveText(*feature.mutable_text()));
  if (HasVocabulary(feature)) return CheckVocabulary(data, WordOptions(feature));
  const std::string& missing = feature.number().missing();
  float value = 0;
  if (!feature.number().has_missing() || missing == "mean" ||
      (absl::SimpleAtof(missing, &value) && std::isfinite(value))) {
    return absl::OkStatus();
  }
  return BadInput("\"missing\" is mean or a number, but found ", Quoted(missing));
}

}  // namespace

absl::Status ResolveData(v1::DataSpec& data) {
  if (!data.eval().empty() && data.has_eval_fraction()) {
    return BadField("data.eval_fraction", "found both \"eval\" and \"eval_fraction\"; keep one");
  }
  if (data.has_eval_key() && !data.has_eval_fraction()) {
    return BadField("data.eval_key",
                    "this key needs \"eval_fraction\"; add that, or remove this key");
  }
  GM_RETURN_IF_ERROR(ResolveFormat(data));
  for (const std::string& name : FeatureNames(data)) {
    if (name.empty()) return BadField("data.features", "a feature needs a name");
    GM_RETURN_IF_ERROR(AtField(ChildPath("data.features", name), ResolveFeature(data, name)));
  }
  return absl::OkStatus();
}

std::vector<std::string> FeatureNames(const v1::DataSpec& data) {
  std::vector<std::string> names;
  for (const auto& [name, feature] : data.features()) names.push_back(name);
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> ColumnsOf(const v1::Feature& feature) {
  if (feature.has_column()) return {feature.column()};
  return {feature.columns().begin(), feature.columns().end()};
}

std::string SourceOf(const v1::Feature& feature) {
  return feature.has_mask() ? feature.mask().of() : feature.shifted().of();
}

bool HasVocabulary(const v1::Feature& feature) {
  return feature.has_category() || feature.has_label() || feature.has_text();
}

v1::Feature::Text WordOptions(const v1::Feature& feature) {
  v1::Feature::Text options;
  if (HasVocabulary(feature)) {
    ABSL_CHECK(options.ParseFromString(KindOptions(feature).SerializeAsString()));
  }
  return options;
}

void ClearVocabularyFile(v1::Feature& feature) {
  if (feature.has_category()) feature.mutable_category()->clear_vocabulary();
  if (feature.has_label()) feature.mutable_label()->clear_vocabulary();
  if (feature.has_text()) feature.mutable_text()->clear_vocabulary();
}

std::string VocabularyOwner(const v1::DataSpec& data, const std::string& name) {
  const v1::Feature::Text options = WordOptions(data.features().at(name));
  return options.has_vocabulary_of() ? options.vocabulary_of() : name;
}

}  // namespace gradmesh
