#include "worker/data/column.h"

#include <algorithm>

#include "common/base/box.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/features.h"

namespace gradmesh::data {

absl::StatusOr<Column> Column::Open(FileSystem& files, const v1::DataSpec& spec,
                                    const v1::DataSummary& data, const std::string& name,
                                    Split split) {
  Column column;
  column.feature_ = spec.features().at(name);
  const std::string source = SourceOf(column.feature_);
  const FeatureFiles own = {files, data.directory(), source.empty() ? name : source};
  const auto damage = [&] {
    return absl::DataLossError(absl::StrCat("the prepared data in ", data.directory(), " lacks ",
                                            Quoted(own.name), ", or is damaged"));
  };
  if (!data.features().contains(name) || !data.features().contains(own.name)) return damage();
  const auto map = [&](std::string_view part, int64_t bytes) -> absl::StatusOr<Mapping> {
    const auto file = files.Open(own.Path(split, part));
    if (file.ok() && (*file)->Size().value_or(-1) == bytes) return (*file)->Map();
    return damage();
  };
  column.summary_ = data.features().at(name);
  const v1::FeatureSummary& stored = data.features().at(own.name);
  column.pad_value_ = (column.feature_.has_shifted() ? column.summary_ : stored).pad_value();
  const bool is_sparse = stored.form() == v1::FeatureSummary::SPARSE;
  const int64_t rows = split == kTrain ? data.train_rows() : data.eval_rows();
  int64_t values = rows * Product(stored.shape());
  if (stored.is_list()) column.item_elements_ = Product(stored.shape()) / stored.shape(0);
  if (stored.is_list() || is_sparse) {
    GM_ASSIGN_OR_RETURN(column.offsets_, map(kOffsets, (rows + 1) * 8));
    values = Items<int64_t>(column.offsets_)[rows];
  }
  const bool is_float32 = stored.form() == v1::FeatureSummary::NUMBERS && !stored.is_float64();
  GM_ASSIGN_OR_RETURN(column.values_, map(kValues, values * (is_float32 ? 4 : 8)));
  if (is_sparse) {
    GM_ASSIGN_OR_RETURN(column.weights_, map(kWeights, values * 4));
  }
  return column;
}

int64_t Column::Length(int64_t row) const {
  if (offsets_ == nullptr) return 1;
  return (Items<int64_t>(offsets_)[row + 1] - Items<int64_t>(offsets_)[row]) / item_elements_;
}

std::vector<int64_t> Column::RowShape(std::span<const int64_t> batch) const {
  std::vector<int64_t> shape(summary_.shape().begin(), summary_.shape().end());
  if (!is_ragged()) return shape;
  shape[0] = 1;
  for (const int64_t row : batch) shape[0] = std::max(shape[0], Length(row));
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
      std::fill(end, out, static_cast<T>(pad_value_));
    }
  } else if (row_elements == 1) {
    for (const int64_t row : rows) *out++ = values[row];
  } else {
    for (const int64_t row : rows) {
      out = std::copy_n(values + row * row_elements, row_elements, out);
    }
  }
}

void Column::Derive(std::span<const int64_t> rows, int64_t row_elements, int64_t* out) const {
  const bool by_length = feature_.has_mask() && !feature_.mask().by_value();
  if (!by_length) Read(rows, row_elements, out);
  for (const int64_t row : rows) {
    const std::span values(std::exchange(out, out + row_elements), row_elements);
    const int64_t length = Length(row);
    if (feature_.has_shifted() && length > 0) {
      std::shift_right(values.begin(), values.begin() + length, 1);
      values[0] = kStartId;
    }
    for (int64_t i = 0; feature_.has_mask() && i < row_elements; ++i) {
      values[i] = (by_length ? i < length : values[i] != pad_value_) ? 1 : 0;
    }
  }
}

void Column::ReadDense(std::span<const int64_t> rows, int64_t row_elements, void* out) const {
  if (feature_.has_mask() || feature_.has_shifted()) {
    Derive(rows, row_elements, static_cast<int64_t*>(out));
  } else if (summary_.is_float64()) {
    Read(rows, row_elements, static_cast<double*>(out));
  } else if (summary_.form() == v1::FeatureSummary::NUMBERS) {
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
