#include "worker/data/convert.h"

#include <array>
#include <set>

#include "absl/strings/str_join.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/version.h"
#include "common/job/data_folders.h"
#include "common/job/reflection.h"
#include "worker/data/features/column_writer.h"
#include "worker/data/features/feature_set.h"
#include "worker/data/features/tokenizer.h"
#include "worker/data/formats/decimal_mark.h"
#include "worker/data/hash.h"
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
        gaps_({files, directory}, kGaps) {}

  absl::Status AddFiles(const std::vector<InputFile>& inputs) {
    const std::string shown = ShownMarks(files_, inputs, options_);
    // In training, the marks of an earlier model count only if the job's own files show none.
    if (!options_.inherited && !shown.empty()) options_.usual_marks.clear();
    options_.usual_marks += shown;
    double total = 1;
    for (const InputFile& input : inputs) total += static_cast<double>(input.bytes);
    double done = 0;
    for (const InputFile& input : inputs) {
      GM_ASSIGN_OR_RETURN(const auto source, OpenRows(files_, input.path, options_));
      GM_RETURN_IF_ERROR(ForEachBlock(
          *source, request_.threads,
          [&](RowBlock& block, int thread) { Read(block, parsed_blocks_[thread]); },
          [&](RowBlock& block, int thread, double share) {
            Report((done + share * static_cast<double>(input.bytes)) / total);
            return Commit(block, parsed_blocks_[thread], input.split);
          }));
      done += static_cast<double>(input.bytes);
      shown_marks_.insert(source->facts().shown_mark);
    }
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
    const std::string shown = absl::StrJoin(shown_marks_, "");
    summary.set_decimal_marks(shown.empty() ? options_.usual_marks : shown);
    std::vector<std::string> warnings = bad_rows_.Warnings();
    GM_RETURN_IF_ERROR(features_.Finish(summary, warnings));
    summary.mutable_warnings()->Assign(warnings.begin(), warnings.end());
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

  absl::Status Commit(RowBlock& block, const ParsedBlock& parsed, Split split) {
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
    return absl::OkStatus();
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
  std::array<int64_t, 2> rows_ = {};
  std::set<std::string> shown_marks_;
};

}  // namespace

absl::StatusOr<std::vector<InputFile>> ListInputs(FileSystem& files, const v1::DataSpec& spec) {
  std::vector<InputFile> inputs;
  std::set<int> training_globs;
  std::set<std::string> held_out;
  for (const Split split : {kTrain, kEval}) {
    const auto& patterns = split == kTrain ? spec.train() : spec.eval();
    for (int i = 0; i < patterns.size(); ++i) {
      const std::string field = ItemPath(split == kTrain ? "data.train" : "data.eval", i);
      const std::string& pattern = patterns[i];
      bool is_glob = false;
      std::vector<std::string> paths = {pattern};
      if (pattern.find_first_of("*?[") != std::string::npos) {
        GM_ASSIGN_OR_RETURN(const bool exists, AsBadInput(files.Exists(pattern)));
        is_glob = !exists;
      }
      if (is_glob) {
        GM_ASSIGN_OR_RETURN(paths, AsBadInput(files.Glob(pattern)));
      }
      if (paths.empty()) return BadField(field, "no file matches ", pattern);
      for (const std::string& path : paths) {
        const absl::StatusOr<std::vector<DataFile>> found = DataFilesAt(files, path);
        GM_RETURN_IF_ERROR(AtField(field, found.status()));
        if (found->empty()) {
          return BadField(field, "the folder ", path,
                          R"( has no files; names that begin with "." or "_" do not count)");
        }
        for (const DataFile& file : *found) {
          inputs.push_back({file.path, split, i, file.bytes});
          if (split == kEval) {
            held_out.insert(file.path);
          } else if (file.path != pattern && !spec.globs_include_eval()) {
            training_globs.insert(i);
          }
        }
      }
    }
  }
  // A folder, or a glob such as *.csv, is not meant to include the files for evaluation, unless
  // those are all.
  const auto is_held_out = [&](const InputFile& input) {
    return input.split == kTrain && training_globs.contains(input.pattern) &&
           held_out.contains(input.path);
  };
  if (std::ranges::count_if(inputs, is_held_out) <
      std::ranges::count(inputs, kTrain, &InputFile::split)) {
    std::erase_if(inputs, is_held_out);
  }
  return inputs;
}

std::string ShownMarks(FileSystem& files, const std::vector<InputFile>& inputs,
                       const ReadOptions& options) {
  const bool reads_numbers = options.wants_all || !options.numeric.empty();
  if (inputs.size() < 2 || !reads_numbers || StatesDecimalMark(options.spec)) return "";
  std::set<std::string> marks;
  for (const InputFile& input : inputs) {
    // Errors are ignored here, and reported when the file is read in its turn.
    if (const OpenedSource source = OpenRows(files, input.path, options); source.ok()) {
      marks.insert((*source)->facts().shown_mark);
    }
  }
  return absl::StrJoin(marks, "");
}

absl::StatusOr<v1::DataSummary> Convert(FileSystem& files, const Request& request,
                                        const std::vector<InputFile>& inputs,
                                        const std::string& directory) {
  ReadOptions options = {.spec = request.spec, .keeps_empty_rows = request.predicts};
  if (request.model) {
    if (request.is_inference) options.inherited = request.model->manifest.job().data();
    options.usual_marks = request.model->manifest.data().decimal_marks();
  }
  GM_ASSIGN_OR_RETURN(FeatureSet features, FeatureSet::Create(files, request, directory, options));
  if (options.wanted.empty()) return BadInput("the model reads no column of the data");
  Converter converter(files, request, std::move(features), std::move(options), directory);
  GM_RETURN_IF_ERROR(converter.AddFiles(inputs));
  return converter.Finish();
}

}  // namespace gradmesh::data
