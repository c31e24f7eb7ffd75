#include "worker/data/column.h"

#include <algorithm>
#include <array>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/features.h"
#include "common/job/media.h"
#include "worker/data/checked_file.h"
#include "worker/data/prepared_folder.h"

namespace gradmesh::data {

absl::StatusOr<Column> Column::Open(PreparedFolder& folder, const v1::DataSpec& spec,
                                    const v1::DataSummary& data, const std::string& name,
                                    Split split) {
  Column column;
  column.feature_ = spec.features().at(name);
  const std::string source = SourceOf(column.feature_);
  const std::string& owner = source.empty() ? name : source;
  const auto mismatch = [&] {
    return PreparedDataDamage(folder.directory(), "lacks rows of " + Quoted(owner));
  };
  if (!data.features().contains(name) || !data.features().contains(owner)) return mismatch();
  const auto open = [&](std::string_view part) {
    return folder.OpenFile(FeatureFileName(owner, split, part));
  };
  column.summary_ = data.features().at(name);
  const v1::FeatureSummary& stored = data.features().at(owner);
  column.pad_value_ = (column.feature_.has_shifted() ? column.summary_ : stored).pad_value();
  const bool is_sparse = stored.form() == v1::FeatureSummary::SPARSE;
  const bool is_float32 = stored.form() == v1::FeatureSummary::NUMBERS && !stored.is_float64();
  const int64_t rows = split == kTrain ? data.train_rows() : data.eval_rows();
  GM_ASSIGN_OR_RETURN(column.values_, open(kValues));
  column.value_count_ = column.values_->bytes() / (is_float32 ? 4 : 8);
  if (IsMedia(stored)) {
    GM_ASSIGN_OR_RETURN(column.extents_, open(kExtents));
    if (column.extents_->bytes() != (rows + 1) * 8) return mismatch();
    column.value_count_ = rows * Product(stored.shape());
  }
  if (stored.is_list()) column.item_elements_ = Product(stored.shape()) / stored.shape(0);
  if (stored.is_list() || is_sparse) {
    GM_ASSIGN_OR_RETURN(column.offsets_, open(kOffsets));
    if (column.offsets_->bytes() != (rows + 1) * 8) return mismatch();
  } else if (column.value_count_ != rows * Product(stored.shape())) {
    return mismatch();
  }
  if (is_sparse) {
    GM_ASSIGN_OR_RETURN(column.weights_, open(kWeights));
    if (column.weights_->bytes() != column.value_count_ * 4) return mismatch();
  }
  return column;
}

absl::StatusOr<std::vector<Range>> Column::RangesOf(std::span<const int64_t> rows,
                                                    int64_t most_values) const {
  std::vector<std::array<int64_t, 2>> bounds(rows.size());
  GM_RETURN_IF_ERROR(offsets_->Gather<int64_t>(rows.size(), [&](size_t i) {
    return CheckedFile::Piece<int64_t>{rows[i], 2, bounds[i].data()};
  }));
  std::vector<Range> ranges;
  ranges.reserve(rows.size());
  for (const auto& [begin, end] : bounds) {
    // A mapped file may have been overwritten since its check, which must not overrun a buffer.
    if (begin < 0 || end < begin || end > value_count_ || end - begin > most_values) {
      return PreparedDataDamage(offsets_->path(), "does not match the values");
    }
    ranges.push_back({begin, end});
  }
  return ranges;
}

absl::StatusOr<std::vector<int64_t>> Column::Lengths(std::span<const int64_t> rows) const {
  std::vector<int64_t> lengths(rows.size(), 1);
  if (offsets_ == nullptr) return lengths;
  GM_ASSIGN_OR_RETURN(const std::vector<Range> ranges, RangesOf(rows, value_count_));
  for (size_t i = 0; i < rows.size(); ++i) lengths[i] = ranges[i].size() / item_elements_;
  return lengths;
}

absl::StatusOr<int64_t> Column::Length(int64_t row) const {
  GM_ASSIGN_OR_RETURN(const std::vector<int64_t> lengths, Lengths({&row, 1}));
  return lengths[0];
}

absl::StatusOr<std::vector<int64_t>> Column::RowShape(std::span<const int64_t> batch) const {
  std::vector<int64_t> shape(summary_.shape().begin(), summary_.shape().end());
  if (!is_ragged()) return shape;
  GM_ASSIGN_OR_RETURN(const std::vector<int64_t> lengths, Lengths(batch));
  shape[0] = 1;
  for (const int64_t length : lengths) shape[0] = std::max(shape[0], length);
  return shape;
}

template <typename T>
absl::Status Column::Read(std::span<const int64_t> rows, int64_t row_elements, T* out) const {
  using Piece = CheckedFile::Piece<T>;
  if (offsets_ != nullptr) {
    GM_ASSIGN_OR_RETURN(const std::vector<Range> ranges, RangesOf(rows, row_elements));
    return values_->Gather<T>(rows.size(), [&](size_t i) {
      T* const row = out + i * row_elements;
      std::fill(row + ranges[i].size(), row + row_elements, static_cast<T>(pad_value_));
      return Piece{ranges[i].begin, ranges[i].size(), row};
    });
  }
  if (row_elements == 1) {
    return values_->Gather<T>(rows.size(), [=](size_t i) { return Piece{rows[i], 1, out + i}; });
  }
  return values_->Gather<T>(rows.size(), [=](size_t i) {
    return Piece{rows[i] * row_elements, row_elements, out + i * row_elements};
  });
}

absl::Status Column::Derive(std::span<const int64_t> rows, int64_t row_elements,
                            int64_t* out) const {
  const bool by_length = feature_.has_mask() && !feature_.mask().by_value();
  if (!by_length) GM_RETURN_IF_ERROR(Read(rows, row_elements, out));
  GM_ASSIGN_OR_RETURN(const std::vector<int64_t> lengths, Lengths(rows));
  for (const int64_t length : lengths) {
    const std::span values(std::exchange(out, out + row_elements), row_elements);
    if (feature_.has_shifted() && length > 0) {
      std::shift_right(values.begin(), values.begin() + std::min(length, row_elements), 1);
      values[0] = kStartId;
    }
    for (int64_t i = 0; feature_.has_mask() && i < row_elements; ++i) {
      values[i] = (by_length ? i < length : values[i] != pad_value_) ? 1 : 0;
    }
  }
  return absl::OkStatus();
}

absl::Status Column::ReadDense(std::span<const int64_t> rows, int64_t row_elements,
                               void* out) const {
  if (feature_.has_mask() || feature_.has_shifted()) {
    return Derive(rows, row_elements, static_cast<int64_t*>(out));
  }
  if (summary_.is_float64()) return Read(rows, row_elements, static_cast<double*>(out));
  if (summary_.form() == v1::FeatureSummary::NUMBERS) {
    return Read(rows, row_elements, static_cast<float*>(out));
  }
  return Read(rows, row_elements, static_cast<int64_t*>(out));
}

absl::StatusOr<std::string> Column::ReadMediaFile(int64_t row) const {
  std::array<int64_t, 2> extent = {};
  GM_RETURN_IF_ERROR(extents_->Gather<int64_t>(
      1, [&](size_t) { return CheckedFile::Piece<int64_t>{row, 2, extent.data()}; }));
  if (extent[0] < 0 || extent[1] < extent[0] || extent[1] > values_->bytes()) {
    return PreparedDataDamage(extents_->path(), "does not match the values");
  }
  std::string file(extent[1] - extent[0], '\0');
  GM_RETURN_IF_ERROR(values_->Gather<char>(1, [&](size_t) {
    return CheckedFile::Piece<char>{extent[0], std::ssize(file), file.data()};
  }));
  return file;
}

absl::StatusOr<SparseRows> Column::ReadSparse(std::span<const int64_t> rows) const {
  GM_ASSIGN_OR_RETURN(const std::vector<Range> ranges, RangesOf(rows, value_count_));
  SparseRows batch = {.offsets = {0}};
  for (const Range range : ranges) batch.offsets.push_back(batch.offsets.back() + range.size());
  const auto gather = [&]<typename T>(const CheckedFile& file, std::vector<T>& items) {
    items.resize(batch.offsets.back());
    return file.Gather<T>(rows.size(), [&](size_t i) {
      return CheckedFile::Piece<T>{ranges[i].begin, ranges[i].size(),
                                   items.data() + batch.offsets[i]};
    });
  };
  GM_RETURN_IF_ERROR(gather(*values_, batch.indices));
  GM_RETURN_IF_ERROR(gather(*weights_, batch.weights));
  return batch;
}

}  // namespace gradmesh::data
