#include "worker/data/column.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/mesh/box.h"

namespace gradmesh::data {

absl::StatusOr<Column> Column::Open(const FeatureFiles& files, Split split, int64_t rows,
                                    const v1::FeatureSummary& summary) {
  const auto map = [&](std::string_view part, int64_t bytes) -> absl::StatusOr<Mapping> {
    const std::string path = files.Path(split, part);
    const auto file = files.files.Open(path, FileSystem::Mode::kRead);
    if (file.ok() && (*file)->Size().value_or(-1) == bytes) return (*file)->Map();
    return absl::DataLossError(
        absl::StrCat("the prepared data ", path, " is missing or damaged; remove its folder"));
  };
  Column column;
  column.summary_ = summary;
  int64_t values = rows * Product(summary.shape());
  if (files.files.Exists(files.Path(split, kOffsets))) {
    GM_ASSIGN_OR_RETURN(column.offsets_, map(kOffsets, (rows + 1) * 8));
    values = Items<int64_t>(column.offsets_)[rows];
  }
  const bool numbers = summary.form() == v1::FeatureSummary::NUMBERS;
  GM_ASSIGN_OR_RETURN(column.values_, map(kValues, values * (numbers ? 4 : 8)));
  if (summary.form() == v1::FeatureSummary::SPARSE) {
    GM_ASSIGN_OR_RETURN(column.weights_, map(kWeights, values * 4));
  }
  return column;
}

std::vector<int64_t> Column::RowShape(std::span<const int64_t> batch) const {
  std::vector<int64_t> shape(summary_.shape().begin(), summary_.shape().end());
  if (!is_ragged()) return shape;
  const auto* offsets = Items<int64_t>(offsets_);
  int64_t longest = 0;
  for (const int64_t row : batch) longest = std::max(longest, offsets[row + 1] - offsets[row]);
  shape[0] = std::max<int64_t>(1, longest / Product(std::span(shape).subspan(1)));
  return shape;
}

template <typename T>
void Column::Read(std::span<const int64_t> rows, int64_t row_elements, T* out) const {
  const T* values = Items<T>(values_);
  if (offsets_ != nullptr) {
    const auto* offsets = Items<int64_t>(offsets_);
    for (const int64_t row : rows) {
      T* const end = std::copy(values + offsets[row], values + offsets[row + 1], out);
      out += row_elements;
      std::fill(end, out, static_cast<T>(summary_.pad_value()));
    }
  } else if (row_elements == 1) {
    for (const int64_t row : rows) *out++ = values[row];
  } else {
    for (const int64_t row : rows) {
      out = std::copy_n(values + row * row_elements, row_elements, out);
    }
  }
}

void Column::ReadDense(std::span<const int64_t> rows, int64_t row_elements, void* out) const {
  if (summary_.form() == v1::FeatureSummary::NUMBERS) {
    Read(rows, row_elements, static_cast<float*>(out));
  } else {
    Read(rows, row_elements, static_cast<int64_t*>(out));
  }
}

SparseRows Column::ReadSparse(std::span<const int64_t> rows) const {
  const auto* offsets = Items<int64_t>(offsets_);
  SparseRows batch = {.offsets = {0}};
  for (const int64_t row : rows) {
    batch.offsets.push_back(batch.offsets.back() + offsets[row + 1] - offsets[row]);
  }
  batch.indices.resize(batch.offsets.back());
  batch.weights.resize(batch.offsets.back());
  for (size_t i = 0; i < rows.size(); ++i) {
    const int64_t count = batch.offsets[i + 1] - batch.offsets[i];
    std::copy_n(Items<int64_t>(values_) + offsets[rows[i]], count,
                batch.indices.begin() + batch.offsets[i]);
    std::copy_n(Items<float>(weights_) + offsets[rows[i]], count,
                batch.weights.begin() + batch.offsets[i]);
  }
  return batch;
}

}  // namespace gradmesh::data
