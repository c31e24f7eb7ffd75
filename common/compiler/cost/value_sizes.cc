#include "common/compiler/cost/value_sizes.h"

#include <algorithm>
#include <map>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/compiler/ir/sizes.h"

namespace gradmesh {

SizeByRows ValueSizes::Elements(int id) const {
  const v1::Value& value = graph_.values(id);
  if (value.form() == v1::Value::SPARSE) {
    const auto feature = data_.features().find(value.feature());
    if (feature == data_.features().end()) return {};
    return {.per_row = static_cast<double>(feature->second.train_values()) / data_.train_rows()};
  }
  const bool has_own_rows = value.has_row_dimension() && !value.is_global();
  double elements = value.has_group_rows() ? model_ranks_ : 1;
  for (const v1::Dimension& dimension : value.shape()) {
    const bool is_global = value.is_global() && DependsOnBatchSize(dimension);
    elements *= std::max<int64_t>(1, is_global ? InGlobalBatch(dimension) : dimension.size());
  }
  if (value.has_split_dimension()) elements /= model_ranks_;
  return has_own_rows ? SizeByRows{.per_row = elements} : SizeByRows{.fixed = elements};
}

int64_t ValueSizes::InGlobalBatch(const v1::Dimension& dimension) const {
  std::map<std::string, std::string> longest;
  for (const auto& [name, feature] : data_.features()) {
    if (feature.lengths_key() == 0) continue;
    longest[absl::StrCat("len(", name, ")")] = absl::StrCat(feature.shape(0));
  }
  // An expression that cannot be evaluated is taken to grow in proportion to the rows.
  const int64_t guess = std::clamp<int64_t>(dimension.size(), 1, INT64_MAX / step_rows_);
  const Dim known = {guess * step_rows_, absl::StrReplaceAll(dimension.symbol(), longest)};
  return Substituted(known, {{std::string(kRowsSymbol), step_rows_}}).size;
}

}  // namespace gradmesh
