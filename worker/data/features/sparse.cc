// The feature `sparse`.

#include "worker/data/features/column_writer.h"
#include "worker/data/features/encoder.h"

namespace gradmesh::data {
namespace {

constexpr int64_t kLargestSize = int64_t{1} << 32;

class SparseEncoder final : public Encoder {
 public:
  SparseEncoder(const v1::Feature::Sparse& options, const FeatureFiles& files)
      : limit_(options.has_size() ? options.size() : kLargestSize),
        size_(options.has_size() ? options.size() : 1),
        offsets_(files, kOffsets),
        indices_(files, kValues),
        weights_(files, kWeights) {}

  absl::Status Add(const InputRow& row) override {
    const absl::Status status = AddVector(row.cells[0].cell, row.first_index, row.split);
    return status.ok() ? status : Annotate(row.cells[0].place.ToString(), status);
  }

  absl::StatusOr<EncodedFeature> Finish() override {
    for (const Split split : {kTrain, kEval}) offsets_.Append(split, indices_.count(split));
    GM_RETURN_IF_ERROR(offsets_.Finish());
    GM_RETURN_IF_ERROR(indices_.Finish());
    GM_RETURN_IF_ERROR(weights_.Finish());
    v1::FeatureSummary summary;
    summary.set_form(v1::FeatureSummary::SPARSE);
    summary.add_shape(size_);
    summary.set_train_values(indices_.count(kTrain));
    return EncodedFeature{summary};
  }

 private:
  absl::Status AddVector(const Cell& cell, int64_t first_index, Split split) {
    const auto list = [&](const std::string& name) {
      const std::optional<Cell> member = cell.Member(name);
      return member ? member->AsList() : std::nullopt;
    };
    const std::optional<Cell::List> indices = list("indices");
    const std::optional<Cell::List> values = list("values");
    if (!indices || !values) return cell.Unexpected(R"({"indices": [...], "values": [...]})");
    if (indices->size != values->size) {
      return BadInput("found ", indices->size, " indices but ", values->size,
                      " values; there must be as many of each");
    }
    offsets_.Append(split, indices_.count(split));
    for (int64_t i = 0; i < indices->size; ++i) {
      GM_ASSIGN_OR_RETURN(const int64_t written, (*indices)[i].Integer());
      GM_ASSIGN_OR_RETURN(const double value, (*values)[i].Number());
      const int64_t index = written - first_index;
      if (index < 0 || index >= limit_) {
        return BadInput("the index ", written, " is outside the size of ", limit_,
                        "; in this format, indices must be from ", first_index, " to ",
                        limit_ - 1 + first_index);
      }
      size_ = std::max(size_, index + 1);
      indices_.Append(split, index);
      weights_.Append(split, static_cast<float>(value));
    }
    return absl::OkStatus();
  }

  const int64_t limit_;
  int64_t size_;
  ColumnWriter<int64_t> offsets_;
  ColumnWriter<int64_t> indices_;
  ColumnWriter<float> weights_;
};

}  // namespace

std::unique_ptr<Encoder> MakeSparseEncoder(const v1::Feature& feature, const FeatureFiles& files) {
  return std::make_unique<SparseEncoder>(feature.sparse(), files);
}

}  // namespace gradmesh::data
