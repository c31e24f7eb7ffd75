#include "worker/data/convert.h"

#include <array>
#include <set>

#include "absl/strings/str_join.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/version.h"
#include "common/job/features.h"
#include "common/job/media.h"
#include "nlohmann/json.hpp"
#include "worker/data/features/column_writer.h"
#include "worker/data/features/feature_set.h"
#include "worker/data/features/tokenizer.h"
#include "worker/data/formats/small_blocks.h"
#include "worker/data/hash.h"
#include "worker/data/media_inputs.h"
#include "worker/data/pipeline.h"

namespace gradmesh::data {
namespace {

class Converter {
 public:
  Converter(FileSystem& files, const Request& request, FeatureSet features, ReadOptions options,
            const std::string& directory)
      : files_(files),
        request_(request),
        spec_(request.spec),
        features_(std::move(features)),
        options_(std::move(options)),
        key_column_(spec_.has_eval_key() ? WantColumn(spec_.eval_key(), options_) : -1),
        parsed_blocks_(request.threads,
                       ParsedBlock{std::vector<FeatureChunk>(features_.encoders().size())}),
        bad_rows_(spec_.max_bad_rows(), /*excuses_empty=*/options_.keeps_empty_rows),
        gaps_({files, directory}, kGaps),
        file_names_({files, directory}, kFileNames) {}

  absl::Status AddFiles(const std::vector<InputFile>& inputs) {
    const std::string shown = ShownMarks(files_, inputs, options_);
    // In training, the marks of an earlier model count only if the job's own files show none.
    if (!options_.inherited && !shown.empty()) options_.usual_marks.clear();
    options_.usual_marks += shown;
    double total = 1;
    for (const InputFile& input : inputs) total += static_cast<double>(input.bytes);
    double done = 0;
    for (const InputFile& input : inputs) {
      GM_ASSIGN_OR_RETURN(auto source, OpenInput(files_, input, options_));
      if (!options_.media.empty()) source = InSmallBlocks(std::move(source));
      GM_RETURN_IF_ERROR(ForEachBlock(
          *source, request_.threads,
          [&](RowBlock& block, int thread) { Read(block, parsed_blocks_[thread]); },
          [&](RowBlock& block, int thread, double share) {
            Report((done + share * static_cast<double>(input.bytes)) / total);
            return Commit(block, parsed_blocks_[thread], input);
          }));
      done += static_cast<double>(input.bytes);
      shown_marks_.insert(source->facts().shown_mark);
    }
    warnings_ = WarningsOfFolders(inputs);
    return absl::OkStatus();
  }

  absl::StatusOr<v1::DataSummary> Finish() {
    GM_RETURN_IF_ERROR(CheckRows());
    Report(1);
    v1::DataSummary summary;
    summary.set_version(kPreparedDataVersion);
    summary.set_train_rows(rows_[kTrain]);
    summary.set_eval_rows(rows_[kEval]);
    summary.set_bad_rows(bad_rows_.count());
    if (bad_rows_.count() > 0) GM_RETURN_IF_ERROR(gaps_.Finish());
    if (names_files()) GM_RETURN_IF_ERROR(file_names_.Finish());
    const std::string shown = absl::StrJoin(shown_marks_, "");
    summary.set_decimal_marks(shown.empty() ? options_.usual_marks : shown);
    std::ranges::copy(bad_rows_.Warnings(), std::back_inserter(warnings_));
    GM_RETURN_IF_ERROR(features_.Finish(summary, warnings_));
    summary.mutable_warnings()->Assign(warnings_.begin(), warnings_.end());
    return summary;
  }

 private:
  // What one thread has parsed from its current block: each feature's values, and each row's hash
  // of `eval_key`.
  struct ParsedBlock {
    std::vector<FeatureChunk> chunks;
    std::vector<uint64_t> keys;
  };

  void Read(RowBlock& block, ParsedBlock& parsed) const {
    missing_values_.Clear(block);
    features_.Read(block, parsed.chunks);
    parsed.keys.clear();
    for (int64_t row = 0; key_column_ >= 0 && row < block.rows(); ++row) {
      const absl::StatusOr<std::string_view> key = WordOf(block.cells(row)[key_column_], block);
      if (!key.ok()) block.Reject(row, key_column_, key.status());
      const std::string_view word = key.value_or("");
      parsed.keys.push_back(
          StableHash(spec_.categories_by_spelling() ? word : CategoryKey(word, block)));
    }
  }

  absl::Status Commit(RowBlock& block, const ParsedBlock& parsed, const InputFile& input) {
    const Split split = input.split;
    const auto& encoders = features_.encoders();
    for (size_t i = 0; i < encoders.size(); ++i) encoders[i]->Check(block, parsed.chunks[i]);
    GM_RETURN_IF_ERROR(bad_rows_.Add(block));
    RowSplits row_splits(block.rows(), split);
    for (const auto& [row, fault] : block.faults()) row_splits[row].reset();
    if (spec_.has_eval_fraction()) HoldOut(parsed, row_splits);
    for (const std::optional<Split> row_split : row_splits) {
      if (row_split) {
        ++rows_[*row_split];
      } else {
        gaps_.Append(split, rows_[split]);
      }
    }
    for (size_t i = 0; i < encoders.size(); ++i) {
      encoders[i]->Append(block, parsed.chunks[i], row_splits);
    }
    if (names_files()) AddFileNames(block, input);
    return absl::OkStatus();
  }

  // The rows of a folder have no lines, so their predictions must say which file they are for.
  bool names_files() const { return request_.predicts && !options_.media.empty(); }

  void AddFileNames(const RowBlock& block, const InputFile& input) {
    for (int64_t row = 0; row < block.rows(); ++row) {
      if (block.faults().contains(row)) continue;
      if (input.folder != nullptr) {
        const nlohmann::json path = Printable(input.folder->paths[block.line(row) - 1]);
        file_names_.Append(kTrain, path.dump());
      }
      file_names_.Append(kTrain, '\n');
    }
  }

  // Picks the rows for `eval_fraction`. The job's seed is not used, so that jobs with different
  // seeds are evaluated on the same rows.
  void HoldOut(const ParsedBlock& parsed, RowSplits& row_splits) const {
    const double fraction = spec_.eval_fraction();
    uint64_t number = rows_[kTrain] + rows_[kEval];
    for (size_t row = 0; row < row_splits.size(); ++row) {
      if (!row_splits[row]) continue;
      const uint64_t key = key_column_ >= 0 ? parsed.keys[row] : number++;
      if (UnitFloat(RandomBits(held_out_key_, key)) < fraction) row_splits[row] = kEval;
    }
    for (size_t i = 0; key_column_ < 0 && i < parsed.chunks.size(); ++i) {
      features_.encoders()[i]->KeepInTraining(parsed.chunks[i], row_splits);
    }
  }

  absl::Status CheckRows() const {
    const int64_t total = rows_[kTrain] + rows_[kEval];
    if (total > 0 && spec_.has_eval_fraction() && (rows_[kTrain] == 0 || rows_[kEval] == 0)) {
      return BadField("data.eval_fraction", "of ", Counted(total, "row"), ", this holds out ",
                      rows_[kEval], ", but training and evaluation each need one");
    }
    const bool lacks_eval = rows_[kEval] == 0 && !spec_.eval().empty();
    if (rows_[kTrain] > 0 && !lacks_eval) return absl::OkStatus();
    const bool is_eval = rows_[kTrain] > 0;
    return BadField(is_eval ? "data.eval" : "data.train", "no rows in ",
                    absl::StrJoin(is_eval ? spec_.eval() : spec_.train(), ", "),
                    bad_rows_.count() > 0 ? " but bad ones; " + bad_rows_.Warnings()[0] : "");
  }

  void Report(double share) const {
    v1::ReadProgress progress;
    progress.set_rows(rows_[kTrain] + rows_[kEval]);
    progress.set_share(std::min(1.0, share));
    request_.report(progress);
  }

  FileSystem& files_;
  const Request& request_;
  const v1::DataSpec& spec_;
  const MissingValues missing_values_{spec_};
  FeatureSet features_;
  ReadOptions options_;
  const int key_column_;
  const uint64_t held_out_key_ = DeriveKey(0, "eval_fraction");
  std::vector<ParsedBlock> parsed_blocks_;  // Each thread has one.
  BadRows bad_rows_;
  ColumnWriter<int64_t> gaps_;
  ColumnWriter<char> file_names_;
  std::vector<std::string> warnings_;
  std::array<int64_t, 2> rows_ = {};
  std::set<std::string> shown_marks_;
};

}  // namespace

ReadOptions ReadOptionsOf(const Request& request) {
  ReadOptions options = {.spec = request.spec, .keeps_empty_rows = request.predicts};
  if (request.model) {
    if (request.is_inference) options.inherited = request.model->manifest.job().data();
    options.usual_marks = request.model->manifest.data().decimal_marks();
  }
  for (const std::string& name : request.features) {
    const v1::Feature& feature = request.spec.features().at(name);
    for (const std::string& column : ColumnsOf(feature)) WantColumn(column, options);
    if (IsMedia(feature)) options.media.insert(feature.column());
  }
  return options;
}

absl::StatusOr<v1::DataSummary> Convert(FileSystem& files, const Request& request,
                                        const std::vector<InputFile>& inputs,
                                        const std::string& directory) {
  ReadOptions options = ReadOptionsOf(request);
  if (!request.is_inference) GM_RETURN_IF_ERROR(CheckClassFolders(inputs, options));
  GM_ASSIGN_OR_RETURN(FeatureSet features, FeatureSet::Create(files, request, directory, options));
  if (options.wanted.empty()) return BadInput("the model reads no column of the data");
  Converter converter(files, request, std::move(features), std::move(options), directory);
  GM_RETURN_IF_ERROR(converter.AddFiles(inputs));
  return converter.Finish();
}

}  // namespace gradmesh::data
