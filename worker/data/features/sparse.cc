// The feature `sparse`.

#include "worker/data/features/column_writer.h"
#include "worker/data/features/encoder.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kLargestSize = int64_t{1} << 32;

class SparseEncoder final : public Encoder {
 public:
  explicit SparseEncoder(FeatureSetup setup)
      : Encoder(std::move(setup)),
        options_(setup_.feature.sparse()),
        offsets_(setup_.files, kOffsets),
        indices_(setup_.files, kValues),
        weights_(setup_.files, kWeights) {
    if (options_.has_size()) {
      size_ = limit_ = options_.size();
    } else if (setup_.earlier && !setup_.earlier->shape().empty()) {
      size_ = known_ = setup_.earlier->shape(0);
    }
  }

  void Append(const RowBlock& block, const Piece& piece, const Fates& fates) override {
    for (int64_t row = 0; row < block.rows(); ++row) {
      if (!fates[row]) continue;
      offsets_.Append(*fates[row], indices_.count(*fates[row]));
      for (int64_t i = piece.ValuesOf(row).begin; i < piece.ends[row]; ++i) {
        if (piece.indices[i] >= known_) {
          ++unknown_;
          continue;
        }
        size_ = std::max(size_, piece.indices[i] + 1);
        indices_.Append(*fates[row], piece.indices[i]);
        weights_.Append(*fates[row], static_cast<float>(piece.numbers[i]));
      }
    }
  }

  absl::StatusOr<v1::FeatureSummary> Finish(std::vector<std::string>& warnings) override {
    for (const Split split : {kTrain, kEval}) offsets_.Append(split, indices_.count(split));
    GM_RETURN_IF_ERROR(offsets_.Finish());
    GM_RETURN_IF_ERROR(indices_.Finish());
    GM_RETURN_IF_ERROR(weights_.Finish());
    if (unknown_ > 0) {
      warnings.push_back(absl::StrCat("left out ", Counted(unknown_, "value"), " of ",
                                      Quoted(setup_.files.name), " beyond the ", size_,
                                      " indices that the model knows"));
    }
    v1::FeatureSummary summary;
    summary.set_form(v1::FeatureSummary::SPARSE);
    summary.add_shape(size_);
    summary.set_train_values(indices_.count(kTrain));
    return summary;
  }

 private:
  absl::StatusOr<int32_t> ReadCell(const Cell& cell, RowBlock& block, Piece& piece) const override {
    GM_RETURN_IF_ERROR(ReadValue(cell, block, piece));
    return RowForm::kSingle;
  }

  absl::Status ReadValue(const Cell& cell, RowBlock& block, Piece& piece) const override {
    const Cell indices = cell.Member("indices");
    const Cell values = cell.Member("values");
    if (!indices.is_list() || !values.is_list()) {
      return cell.Unexpected(R"({"indices": [...], "values": [...]})");
    }
    if (indices.items().size() != values.items().size()) {
      return BadInput("found ", indices.items().size(), " indices but ", values.items().size(),
                      " values; there must be as many of each");
    }
    const FileFacts& file = block.file();
    const int64_t first = options_.has_first_index() ? options_.first_index() : file.first_index;
    for (size_t i = 0; i < indices.items().size(); ++i) {
      GM_ASSIGN_OR_RETURN(const int64_t written, ReadInteger(indices.items()[i], file.marks));
      GM_ASSIGN_OR_RETURN(const double value, ReadNumber(values.items()[i], file.marks));
      if (written < first || written - first >= limit_) {
        return BadInput("the index ", written, " is outside the size of ", limit_,
                        "; indices must be from ", first, " to ", limit_ - 1 + first,
                        ", unless the feature has another first_index");
      }
      piece.indices.push_back(written - first);
      piece.numbers.push_back(value);
    }
    return absl::OkStatus();
  }

  const v1::Feature::Sparse& options_;
  // An index beyond the first is a fault, and one beyond the second is left out.
  int64_t limit_ = kLargestSize;
  int64_t known_ = kLargestSize;
  int64_t size_ = 1;
  int64_t unknown_ = 0;
  ColumnWriter<int64_t> offsets_;
  ColumnWriter<int64_t> indices_;
  ColumnWriter<float> weights_;
};

}  // namespace

std::unique_ptr<Encoder> MakeSparseEncoder(FeatureSetup setup) {
  return std::make_unique<SparseEncoder>(std::move(setup));
}

}  // namespace gradmesh::data
