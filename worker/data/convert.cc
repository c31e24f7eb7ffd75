#include "worker/data/convert.h"

#include <array>
#include <set>

#include "absl/strings/str_join.h"
#include "arrow/record_batch.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/base/version.h"
#include "common/job/reflection.h"
#include "common/job/resolve.h"
#include "common/storage/job_files.h"
#include "nlohmann/json.hpp"
#include "worker/data/features/encoder.h"
#include "worker/data/formats/row_source.h"

namespace gradmesh::data {
namespace {

class Converter {
 public:
  Converter(FileSystem& files, const v1::DataSpec& spec, const std::string& directory)
      : files_(files), spec_(spec), directory_(directory) {
    std::set<std::string> wanted;
    for (const std::string& name : FeatureNames(spec)) {
      const v1::Feature& feature = spec.features().at(name);
      const auto number = static_cast<int>(features_.size());
      features_.push_back(
          {name, ColumnsOf(feature), MakeEncoder(feature, {files, directory, number})});
      wanted.insert(features_.back().columns.begin(), features_.back().columns.end());
    }
    options_ = {.wanted_columns = {wanted.begin(), wanted.end()},
                .format = spec.format(),
                .delimiter = spec.delimiter(),
                .column_names = {spec.columns().begin(), spec.columns().end()}};
  }

  // `path` must last until Finish.
  absl::Status AddFile(const std::string& path, Split split) {
    GM_ASSIGN_OR_RETURN(const auto source, OpenRows(files_, path, options_));
    while (true) {
      GM_ASSIGN_OR_RETURN(const std::optional<RowBlock> block, source->Next());
      if (!block) return absl::OkStatus();
      std::vector<Split> splits(block->lines.size());
      for (Split& row_split : splits) {
        row_split = IsHeldOut(rows_[kTrain] + rows_[kEval]) ? kEval : split;
        ++rows_[row_split];
      }
      for (const Feature& feature : features_) {
        GM_RETURN_IF_ERROR(AddBlock(feature, path, *block, splits));
      }
    }
  }

  int64_t rows(Split split) const { return rows_[split]; }

  absl::StatusOr<v1::DataSummary> Finish() {
    v1::DataSummary summary;
    summary.set_version(kPreparedDataVersion);
    summary.set_train_rows(rows_[kTrain]);
    summary.set_eval_rows(rows_[kEval]);
    nlohmann::json vocabularies = nlohmann::json::object();
    for (const Feature& feature : features_) {
      absl::StatusOr<EncodedFeature> encoded = feature.encoder->Finish();
      if (absl::IsInvalidArgument(encoded.status())) {
        return AtField(ChildPath("data.features", feature.name), encoded.status());
      }
      GM_RETURN_IF_ERROR(encoded.status());
      (*summary.mutable_features())[feature.name] = encoded->summary;
      if (!encoded->vocabulary.empty()) vocabularies[feature.name] = encoded->vocabulary;
    }
    GM_RETURN_IF_ERROR(
        WriteFile(files_, JoinPath(directory_, job_files::kVocabularies), vocabularies.dump()));
    return summary;
  }

 private:
  struct Feature {
    std::string name;
    std::vector<std::string> columns;
    std::unique_ptr<Encoder> encoder;
  };

  // By the row's position alone, so that jobs with other seeds are judged on the same rows.
  bool IsHeldOut(int64_t row) const {
    return UnitFloat(RandomBits(held_out_key_, row)) < spec_.eval_fraction();
  }

  static absl::Status AddBlock(const Feature& feature, const std::string& path,
                               const RowBlock& block, const std::vector<Split>& splits) {
    arrow::ArrayVector arrays;
    for (const std::string& name : feature.columns) {
      arrays.push_back(block.columns->GetColumnByName(name));
    }
    std::vector<PlacedCell> cells;
    for (int64_t row = 0; row < std::ssize(splits); ++row) {
      cells.clear();
      for (size_t i = 0; i < arrays.size(); ++i) {
        cells.push_back({Cell(*arrays[i], row), {path, block.lines[row], feature.columns[i]}});
      }
      GM_RETURN_IF_ERROR(feature.encoder->Add({cells, splits[row], block.first_index}));
    }
    return absl::OkStatus();
  }

  FileSystem& files_;
  const v1::DataSpec& spec_;
  const std::string& directory_;
  const uint64_t held_out_key_ = DeriveKey(0, "eval_fraction");
  std::vector<Feature> features_;
  ReadOptions options_;
  std::array<int64_t, 2> rows_ = {};
};

}  // namespace

absl::StatusOr<v1::DataSummary> Convert(FileSystem& files, const v1::DataSpec& spec,
                                        const InputFiles& inputs, const std::string& directory) {
  Converter converter(files, spec, directory);
  for (const std::string& path : inputs.train) GM_RETURN_IF_ERROR(converter.AddFile(path, kTrain));
  const int64_t total = converter.rows(kTrain) + converter.rows(kEval);
  if (total == 0) return BadField("data.train", "no rows in ", absl::StrJoin(inputs.train, ", "));
  if (spec.has_eval_fraction() && (converter.rows(kTrain) == 0 || converter.rows(kEval) == 0)) {
    return BadField("data.eval_fraction", "of ", Counted(total, "row"), ", this holds out ",
                    converter.rows(kEval), ", but training and evaluation each need one");
  }
  for (const std::string& path : inputs.eval) GM_RETURN_IF_ERROR(converter.AddFile(path, kEval));
  if (!inputs.eval.empty() && converter.rows(kEval) == 0) {
    return BadField("data.eval", "no rows in ", absl::StrJoin(inputs.eval, ", "));
  }
  return converter.Finish();
}

}  // namespace gradmesh::data
