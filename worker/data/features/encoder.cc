#include "worker/data/features/encoder.h"

#include <cmath>

#include "common/base/text.h"

namespace gradmesh::data {

std::string Place::ToString() const {
  if (line == 0) return std::string(path);
  return absl::StrCat(Printable(path), ":", line, ": column ", Quoted(column));
}

std::unique_ptr<Encoder> MakeEncoder(const v1::Feature& feature, const FeatureFiles& files) {
  if (feature.has_sparse()) return MakeSparseEncoder(feature, files);
  if (feature.has_category() || feature.has_label()) return MakeWordEncoder(feature, files);
  return MakeNumericEncoder(feature, files);
}

void Extremes::Add(double value, const Place& place) {
  if (!smallest_ || value < smallest_->value) smallest_ = {value, place};
  if (!largest_ || value > largest_->value) largest_ = {value, place};
  if (!fraction_ && value != std::trunc(value)) fraction_ = {value, place};
  if (!not_a_sign_ && std::abs(value) != 1) not_a_sign_ = {value, place};
}

void Extremes::WriteTo(v1::FeatureSummary& summary) const {
  const auto write = [](const Seen& seen, v1::Cell& cell) {
    cell.set_value(seen.value);
    cell.set_place(seen.place.ToString());
  };
  if (smallest_) write(*smallest_, *summary.mutable_smallest());
  if (largest_) write(*largest_, *summary.mutable_largest());
  if (fraction_) write(*fraction_, *summary.mutable_fraction());
  if (not_a_sign_) write(*not_a_sign_, *summary.mutable_not_a_sign());
}

}  // namespace gradmesh::data
