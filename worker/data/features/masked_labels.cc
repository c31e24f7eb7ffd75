#include "worker/data/features/masked_labels.h"

#include <cmath>

#include "common/job/features.h"
#include "worker/data/formats/numbers.h"

namespace gradmesh::data {

void MarkMaskedLabels(const v1::Feature& mask, const v1::Feature& source, const FeatureChunk& cells,
                      FeatureChunk& labels) {
  const bool by_length = mask.has_mask() && !mask.mask().by_value();
  if (!by_length && !source.has_id() && (!source.has_number() || source.number().has_scale())) {
    return;
  }
  const auto padding = static_cast<double>(source.id().pad_value());
  const double masking = mask.has_mask() ? padding : 0;
  const bool masks_missing =
      source.number().has_missing() && ParseNumber(source.number().missing()) == 0;
  const int64_t stated_length =
      source.has_id() ? source.id().length() : WordOptions(source).length();

  labels.is_masked.assign(labels.size(), false);
  for (int64_t row = 0; row < std::ssize(labels.ends); ++row) {
    const Range own = cells.ValuesOf(row);
    const int64_t item = Product(cells.ItemShape(cells.forms[row]));
    const int64_t length = stated_length > 0 ? stated_length : own.size() / item;
    const int64_t positions = by_length ? length : length * item;
    const auto masks = [&](int64_t position) {
      if (by_length) return position >= own.size() / item;
      const double value = position < own.size() ? cells.numbers[own.begin + position] : padding;
      return std::isnan(value) ? masks_missing : value == masking;
    };
    // One loss may cover several labels. Shapes that do not fit are refused with the model.
    const Range range = labels.ValuesOf(row);
    if (positions == 0 || range.size() % positions != 0) continue;
    for (int64_t i = 0; i < range.size(); ++i) {
      labels.is_masked[range.begin + i] = masks(i / (range.size() / positions));
    }
  }
}

}  // namespace gradmesh::data
