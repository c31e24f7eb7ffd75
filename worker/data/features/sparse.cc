// The encoder of `sparse` features.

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
      size_ = setup_.earlier->shape(0);
      can_grow_ = !setup_.is_inference && !setup_.data.size_by_evaluation();
    } else {
      size_ = std::max(size_, setup_.use.saved_rows);
    }
  }

  void Append(const RowBlock& block, const FeatureChunk& chunk,
              const RowSplits& row_splits) override {
    for (int64_t row = 0; row < block.rows(); ++row) {
      if (!row_splits[row]) continue;
      offsets_.Append(*row_splits[row], indices_.count(*row_splits[row]));
      int64_t& size = can_grow_ && setup_.DecidesSizes(*row_splits[row]) ? size_ : size_of_others_;
      for (int64_t i = chunk.ValuesOf(row).begin; i < chunk.ends[row]; ++i) {
        if (!can_grow_ && chunk.indices[i] >= size_) {
          ++unseen_;
          continue;
        }
        size = std::max(size, chunk.indices[i] + 1);
        indices_.Append(*row_splits[row], chunk.indices[i]);
        weights_.Append(*row_splits[row], static_cast<float>(chunk.numbers[i]));
      }
    }
  }

  absl::StatusOr<v1::FeatureSummary> Finish(std::vector<std::string>& warnings) override {
    for (const Split split : {kTrain, kEval}) offsets_.Append(split, indices_.count(split));
    if (size_of_others_ > size_) ClearUnseen();
    GM_RETURN_IF_ERROR(offsets_.Finish());
    GM_RETURN_IF_ERROR(indices_.Finish());
    GM_RETURN_IF_ERROR(weights_.Finish());
    if (unseen_ > 0) {
      warnings.push_back(absl::StrCat("left out ", Counted(unseen_, "value"), " of ",
                                      Quoted(setup_.files.name), " as unseen, beyond the ", size_,
                                      " indices that the model knows"));
    }
    v1::FeatureSummary summary;
    summary.set_form(v1::FeatureSummary::SPARSE);
    summary.add_shape(size_);
    summary.set_train_values(indices_.count(kTrain));
    return summary;
  }

 private:
  // Evaluation rows may be written before the size is known, so their values beyond it are zeroed
  // afterwards.
  void ClearUnseen() {
    std::array<std::vector<bool>, 2> is_unseen;
    indices_.Rewrite([&](Split split, int64_t, std::span<int64_t> indices) {
      for (int64_t& index : indices) {
        is_unseen[split].push_back(index >= size_);
        if (index >= size_) index = 0;
      }
    });
    weights_.Rewrite([&](Split split, int64_t at, std::span<float> weights) {
      for (float& weight : weights) {
        const int64_t position = at++;
        if (position >= std::ssize(is_unseen[split]) || !is_unseen[split][position]) continue;
        weight = 0;
        ++unseen_;
      }
    });
  }

  absl::StatusOr<int32_t> ReadCell(const Cell& cell, RowBlock& block,
                                   FeatureChunk& chunk) const override {
    GM_RETURN_IF_ERROR(ReadValue(cell, block, chunk));
    return RowForm::kSingle;
  }

  absl::Status ReadValue(const Cell& cell, RowBlock& block, FeatureChunk& chunk) const override {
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
    const v1::Feature::Sparse& before = setup_.earlier_feature->sparse();
    if (!options_.has_first_index() && before.has_first_index() && before.first_index() != first) {
      return BadInput("the model of model.weights counts indices from ", before.first_index(),
                      ", but this format from ", first, "; give the feature its first_index");
    }
    for (size_t i = 0; i < indices.items().size(); ++i) {
      GM_ASSIGN_OR_RETURN(const int64_t written, ReadInteger(indices.items()[i], file.marks));
      GM_ASSIGN_OR_RETURN(const double value, ReadNumber(values.items()[i], file.marks));
      if (written < first || written - first >= limit_) {
        return BadInput("the index ", written, " is outside the size of ", limit_,
                        "; indices must be from ", first, " to ", limit_ - 1 + first,
                        ", unless the feature has another first_index");
      }
      chunk.indices.push_back(written - first);
      chunk.numbers.push_back(value);
    }
    return absl::OkStatus();
  }

  const v1::Feature::Sparse& options_;
  // An index from `limit_` on is a fault. One from `size_` on is unseen, unless it raises that
  // size.
  int64_t limit_ = kLargestSize;
  int64_t size_ = 1;
  bool can_grow_ = true;
  // The size that the remaining rows, such as those for evaluation, would need.
  int64_t size_of_others_ = 0;
  int64_t unseen_ = 0;
  ColumnWriter<int64_t> offsets_;
  ColumnWriter<int64_t> indices_;
  ColumnWriter<float> weights_;
};

}  // namespace

std::unique_ptr<Encoder> MakeSparseEncoder(FeatureSetup setup) {
  return std::make_unique<SparseEncoder>(std::move(setup));
}

}  // namespace gradmesh::data
