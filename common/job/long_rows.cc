#include "common/job/long_rows.h"

#include <algorithm>

#include "common/base/box.h"
#include "common/base/text.h"
#include "common/job/features.h"
#include "common/job/reflection.h"

namespace gradmesh {
namespace {

// A row stands out if it is this many times as long as the average one.
constexpr int64_t kOutlierFactor = 4;

std::string WayToShorten(const std::string& name, const v1::Feature& feature) {
  const std::string field = ChildPath("data.features", name);
  if (feature.has_text()) return absl::StrCat("set ", field, ".text.max_length to cut such rows");
  if (feature.has_audio()) return absl::StrCat("set ", field, ".audio.max_length to cut such rows");
  if (feature.has_id() || feature.has_category()) {
    return absl::StrCat("set ", field, feature.has_id() ? ".id" : ".category",
                        ".length to cut such rows");
  }
  return "shorten or remove such rows";
}

}  // namespace

std::string LongRowAdvice(const v1::JobSpec& spec, const v1::DataSummary& data,
                          int64_t rows_at_once) {
  std::string advice;
  int64_t longest = 1;
  for (const std::string& name : FeatureNames(spec.data())) {
    const v1::Feature& feature = spec.data().features().at(name);
    if (!data.features().contains(name) || !SourceOf(feature).empty()) continue;
    const v1::FeatureSummary& summary = data.features().at(name);
    if (summary.lengths_key() == 0 || summary.shape().empty()) continue;
    const int64_t length = summary.shape(0);
    if (length <= longest) continue;
    const int64_t item_values = std::max<int64_t>(1, Product(summary.shape()) / length);
    const int64_t average =
        summary.train_values() / item_values / std::max<int64_t>(1, data.train_rows());
    if (rows_at_once > 1 && length < kOutlierFactor * std::max<int64_t>(1, average)) continue;
    longest = length;
    const std::string& place = summary.longest_place();
    advice = absl::StrCat(". The longest row of ", Quoted(name), " has ",
                          Counted(length, feature.has_text() ? "token" : "item"),
                          place.empty() ? "" : " (" + place + ")", ", and the average row ",
                          average, "; ", WayToShorten(name, feature));
  }
  return advice;
}

}  // namespace gradmesh
