#include "worker/data/padded_ids.h"

#include <algorithm>
#include <span>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/features.h"
#include "common/job/reflection.h"
#include "worker/data/column.h"

namespace gradmesh::data {
namespace {

absl::StatusOr<bool> ComesPadded(const Column& ids, int64_t rows) {
  const int64_t pad_value = ids.summary().pad_value();
  const auto is_real = [&](int64_t id) { return id != pad_value; };
  std::vector<int64_t> values(ids.summary().shape(0));
  bool has_padding = false;
  GM_ASSIGN_OR_RETURN(const int64_t first_length, ids.Length(0));
  for (int64_t row = 0; row < rows; ++row) {
    GM_RETURN_IF_ERROR(ids.ReadDense({&row, 1}, std::ssize(values), values.data()));
    GM_ASSIGN_OR_RETURN(const int64_t length, ids.Length(row));
    if (length != first_length) return false;
    const auto own = std::span(values).first(length);
    if (!std::ranges::is_partitioned(own, is_real)) return false;
    has_padding |= !own.empty() && !is_real(own.back());
  }
  return has_padding;
}

}  // namespace

absl::Status CheckMasksOfPaddedIds(PreparedFolder& folder, const v1::DataSpec& spec,
                                   const v1::DataSummary& data) {
  for (const std::string& name : FeatureNames(spec)) {
    const v1::Feature& feature = spec.features().at(name);
    if (!feature.has_mask() || feature.mask().has_by_value()) continue;
    const std::string& source = feature.mask().of();
    if (!spec.features().at(source).has_id() || data.features().at(source).shape_size() != 1) {
      continue;
    }
    GM_ASSIGN_OR_RETURN(const Column ids, Column::Open(folder, spec, data, source, kTrain));
    GM_ASSIGN_OR_RETURN(const bool comes_padded, ComesPadded(ids, data.train_rows()));
    if (!comes_padded) continue;
    return BadField(ChildPath("data.features", name), "all rows of ", Quoted(source),
                    " are equally long, and some end in ", ids.summary().pad_value(),
                    "; set by_value to true if that is padding, and to false if it is a token");
  }
  return absl::OkStatus();
}

}  // namespace gradmesh::data
